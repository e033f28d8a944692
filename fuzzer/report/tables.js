// Filters, sorts and fits the tables, and lets the arrow keys move in them.
"use strict";

const one = (selector, root = document) => root.querySelector(selector);
const every = (selector, root = document) => [...root.querySelectorAll(selector)];
const KEYWORDS = new Map(Object.entries(JSON.parse(one("#keywords").textContent)));
const findingRows = every("#finding-list tbody tr"); // by rank
const FIRST_ROWS = 25;

const wordsOf = (text) => (text ?? "").toLowerCase().split(/[\s,]+/).filter(Boolean);

function matches(row, state) {
  const { id, kernel, places, keywords, severity, cause, status } = row.dataset;
  const own = [...wordsOf(keywords), severity, cause, status];
  const text = `${row.cells[1].textContent} ${kernel} ${id} ${places} ${own.join(" ")}`.toLowerCase();
  const has = (word) => (KEYWORDS.has(word) ? own.includes(KEYWORDS.get(word)) : text.includes(word));
  const isChosen = (name) => [null, row.dataset[name]].includes(state.get(name));
  return ["severity", "cause", "status"].every(isChosen) && wordsOf(state.get("q")).every(has);
}

// `sort` is a column's heading, with a minus before it for a descending order.
function sortedFindings(sort) {
  let rows = findingRows;
  for (const header of every("#finding-list th")) {
    const sign = { [header.textContent]: 1, [`-${header.textContent}`]: -1 }[sort];
    header.ariaSort = { 1: "ascending", "-1": "descending" }[sign] ?? null;
    const compare = (a, b) =>
      "key" in a.dataset ? a.dataset.key - b.dataset.key : a.textContent.localeCompare(b.textContent);
    const cell = (row) => row.cells[header.cellIndex];
    if (sign) rows = rows.toSorted((a, b) => sign * compare(cell(a), cell(b)));
  }
  return rows;
}

function listFindings(state) {
  if (!findingRows.length) return;
  const rows = sortedFindings(state.get("sort")).filter((row) => matches(row, state));
  const shown = state.has("all") ? rows : rows.slice(0, FIRST_ROWS);
  one("#finding-list tbody").replaceChildren(...shown);
  const share = `${rows.length.toLocaleString("en")} of ${findingRows.length.toLocaleString("en")}`;
  one("#shown").textContent = rows.length ? share : "No finding matches.";
  one("#more").textContent = `Show all ${rows.length.toLocaleString("en")}`;
  one("#more").hidden = shown.length === rows.length;
}

function listKernels(state) {
  const words = wordsOf(state.get("kernels"));
  for (const row of every("#grid tbody tr")) {
    row.hidden = !words.every((word) => row.cells[0].textContent.toLowerCase().includes(word));
  }
}

function findingsOf(kernel) {
  const rows = findingRows.filter((row) => row.dataset.kernel === kernel);
  if (!rows.length) return null;
  const table = one("#finding-list").cloneNode(true);
  table.removeAttribute("id");
  table.classList.add("findings");
  for (const header of every("th", table)) {
    header.replaceChildren(header.textContent);
    header.ariaSort = null;
  }
  table.tBodies[0].replaceChildren(...rows.map((row) => row.cloneNode(true)));
  return table;
}

// A table that is too wide for the screen becomes a list.
function fitTables(root) {
  for (const table of every("table", root)) {
    table.classList.remove("stacked");
    const width = table.offsetWidth;
    table.classList.add("stacked");
    table.classList.toggle("stacked", width > table.offsetWidth + 1);
  }
}

const stopsIn = (root) => every("a, button", root).filter((stop) => !stop.closest("[hidden]"));

// Each table is one Tab stop, which stays where the focus last was.
function giveTabStop(table, stop = null) {
  const stops = stopsIn(table);
  stop ??= stops.find((each) => each.getAttribute("tabindex") === "0" && each.closest("tbody"));
  stop ??= stops.find((each) => each.closest("tbody")) ?? stops[0];
  for (const each of every("a, button", table)) {
    const index = each === stop ? "0" : "-1";
    if (each.getAttribute("tabindex") !== index) each.tabIndex = index;
  }
}

function neighbour(table, from, key) {
  const row = from.closest("tr");
  const beside = stopsIn(row);
  const rows = [...table.rows].filter((each) => stopsIn(each).length);
  const distance = (stop) => Math.abs(stop.closest("td, th").cellIndex - from.closest("td, th").cellIndex);
  const below = (steps) => {
    const other = rows[Math.min(Math.max(rows.indexOf(row) + steps, 0), rows.length - 1)];
    return stopsIn(other).toSorted((a, b) => distance(a) - distance(b))[0];
  };
  return {
    ArrowLeft: beside[beside.indexOf(from) - 1], ArrowRight: beside[beside.indexOf(from) + 1],
    Home: beside[0], End: beside.at(-1),
    ArrowUp: below(-1), ArrowDown: below(1), PageUp: below(-20), PageDown: below(20),
  }[key];
}

document.addEventListener("keydown", (event) => {
  const table = event.target.closest("[data-arrows]");
  if (!table || event.altKey || event.ctrlKey || event.metaKey) return;
  const next = neighbour(table, event.target, event.key);
  if (next) event.preventDefault();
  next?.focus();
});

document.addEventListener("focusin", ({ target }) => {
  const table = target.closest("[data-arrows]");
  if (table) giveTabStop(table, target);
});
