// What test_report.py asks of the page as it is drawn.

function cells() {
  return [...document.querySelectorAll("#grid .cell")].map((cell) => {
    const place = [...new URLSearchParams(cell.hash.slice(1)).values()];
    return [place, cell.dataset.state, cell.textContent, cell.title, getComputedStyle(cell).backgroundColor];
  });
}

// The words that reach past the screen, and the numbers that are broken over two lines.
function cutOff(width) {
  const cut = [], walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    if (!node.parentElement.checkVisibility() || node.parentElement.closest("svg, pre, option")) continue;
    for (const { 0: word, index } of node.data.matchAll(/\S+/g)) {
      const range = new Range();
      range.setStart(node, index);
      range.setEnd(node, index + word.length);
      const boxes = [...range.getClientRects()], isNumber = /^[\d.,]+$/.test(word);
      if (boxes.some((box) => box.right > width) || (isNumber && boxes.length > 1)) cut.push(word);
    }
  }
  return cut;
}

// The page's own luminance, and then WCAG's contrast ratio for each piece of text.
function contrasts() {
  const linear = (value) => ((value / 255 + 0.055) / 1.055) ** 2.4;
  const luminance = (colour) => {
    const [red, green, blue] = colour.match(/[\d.]+/g).map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const ground = (element) => {
    const own = getComputedStyle(element).backgroundColor;
    return own === "rgba(0, 0, 0, 0)" ? ground(element.parentElement) : own;
  };
  const ratios = [...document.querySelectorAll("main :is(h1, a, td, p, .cell, .badge)")].map((element) => {
    const pair = [getComputedStyle(element).color, ground(element)].map(luminance);
    return Math.max(...pair) / Math.min(...pair);
  });
  return [luminance(ground(document.body)), ...ratios];
}
