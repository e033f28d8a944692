// Draws the charts. Their numbers and Plotly are in the page as gzip.

const DTYPE_COLOURS = {
  float32: "#2f86d1", float16: "#e07b00", bfloat16: "#2f9e63", float64: "#9468c9",
  float8_e4m3fn: "#b9634a", float8_e5m2: "#d04fa8",
};
const LEAST_DECADE = -2; // a smaller error is drawn there, and no error at all below it

function unpacked(name) {
  const bytes = Uint8Array.from(atob(one(`#packed-${name}`).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

const dataLoaded = unpacked("data").json();
const plotlyLoaded = dataLoaded.then(async () => {
  document.body.appendChild(document.createElement("script")).text = await unpacked("plotly").text();
});

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
// Plotly reads tags in its labels.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const axis = (text, rest = {}) => ({
  title: { text, standoff: 8 }, automargin: true, fixedrange: true, gridcolor: colour("line"), zeroline: false, ...rest,
});
const range = (from, to, step) => Array.from({ length: Math.floor((to - from) / step) + 1 }, (_, i) => from + i * step);
const power = (decade) => (decade >= -1 && decade < 4 ? (10 ** decade).toLocaleString("en") : `10<sup>${decade}</sup>`);

async function plot(element, traces, layout) {
  await plotlyLoaded;
  if (!element.checkVisibility()) return; // the reader has moved on
  const base = {
    margin: { l: 50, r: 12, t: 10, b: 40 },
    font: { family: "system-ui, sans-serif", size: 12, color: colour("ink") },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent",
    legend: { orientation: "h", y: 1, yanchor: "bottom" }, showlegend: true,
    dragmode: false, width: element.clientWidth, height: element.clientHeight,
  };
  Plotly.react(element, traces, { ...base, ...layout }, { displayModeBar: false });
}

function drawMap(element, { wrong, steps, shape }) {
  const gap = wrong[0].length <= 64 ? 1 : 0;
  const trace = {
    type: "heatmap", z: wrong, zmin: 0, zmax: 1, dy: steps[0], dx: steps[1], xgap: gap, ygap: gap,
    colorscale: [[0, colour("clean-fill")], [1, colour("error")]],
    showscale: false, hovertemplate: "row %{y}, column %{x}<extra></extra>",
  };
  const whole = (count, step) => ({ showgrid: false, ...(count < 12 && { dtick: step }) });
  plot(element, [trace], {
    height: 80 + Math.min(22 * wrong.length, 200),
    width: Math.min(element.clientWidth, 340 + 22 * wrong[0].length),
    showlegend: false,
    xaxis: axis(`the wrong elements of [${shape.join(", ")}], in red`, whole(wrong[0].length, steps[1])),
    yaxis: axis("", { autorange: "reversed", ...whole(wrong.length, steps[0]) }),
  });
}

function drawTimeline(element, { ends: [start, end], found }) {
  const traces = Object.entries(found)
    .filter(([, times]) => times.length)
    .map(([severity, times]) => ({
      name: severity, mode: "lines", x: [start, ...times, end],
      y: [0, ...times.map((_, i) => i + 1), times.length],
      line: { shape: "hv", color: colour(severity) },
    }));
  const isFew = Object.values(found).every((times) => times.length < 8);
  plot(element, traces, { xaxis: axis("UTC"), yaxis: axis("findings", { rangemode: "tozero", ...(isFew && { dtick: 1 }) }) });
}

// The axis is logarithmic, with a line of its own for no error and one for an infinite error.
function drawCurves(element, curves, binades) {
  const finite = curves.flatMap((curve) => curve.ulps).filter(Number.isFinite);
  const top = Math.ceil(Math.log10(finite.reduce((a, b) => Math.max(a, b), 1)));
  const step = Math.ceil((top - LEAST_DECADE) / 6);
  const decades = range(LEAST_DECADE, top + step - 1, step);
  const [exact, infinite] = [LEAST_DECADE - step, decades.at(-1) + step];
  const height = (ulps) => (ulps === "Infinity" ? infinite : ulps ? Math.max(Math.log10(ulps), LEAST_DECADE) : exact);
  const words = (ulps) => (ulps === "Infinity" ? "an infinite error" : ulps ? `${ulps} ULP` : "exact");
  const several = new Set(curves.map((curve) => curve.name)).size > 1;
  const nameOf = (c) => asText(`${c.dtype}${several ? ` ${c.name}` : ""}${c.is_sample ? ", sampled" : ""}`);
  const lines = curves.flatMap((curve) =>
    ["positive", "negative"].map((sign, i) => {
      const half = (values) => values.slice((i * values.length) / 2, ((i + 1) * values.length) / 2);
      const x = half(binades[curve.dtype]).map((start) => (Number.isFinite(start) ? start : null));
      const ulps = half(curve.ulps).map((each, at) => (x[at] === null ? null : each));
      return {
        name: nameOf(curve), legendgroup: nameOf(curve), showlegend: !i, mode: "lines",
        x, y: ulps.map((each) => (each === null ? null : height(each))), text: ulps.map(words),
        line: { shape: "hv", width: 1.5, dash: i ? "dot" : "solid", color: DTYPE_COLOURS[curve.dtype] },
        hovertemplate: `%{text} on ${sign} inputs from %{x:.3g}`,
      };
    }),
  );
  plot(element, lines, {
    xaxis: axis("size of a finite input; dotted if negative", { type: "log", exponentformat: "power" }),
    yaxis: axis("ULP", {
      range: [exact - step / 3, infinite + step / 3], tickvals: [exact, ...decades, infinite],
      ticktext: ["exact", `≤ ${10 ** LEAST_DECADE}`, ...decades.slice(1).map(power), "infinite"],
    }),
  });
}

function drawHistogram(element, histograms, buckets) {
  if (!histograms.length) return element.replaceWith("No values were compared.");
  const bars = histograms.map(({ dtype, counts }) => ({
    type: "bar", name: asText(dtype), x: buckets, y: counts, marker: { color: DTYPE_COLOURS[dtype] },
  }));
  const top = Math.max(Math.ceil(Math.log10(Math.max(...histograms.flatMap((h) => h.counts)))), 1);
  const decades = range(0, top, 1);
  plot(element, bars, {
    colorway: ["#8a939e", "#c9a227", "#2aa6b0", "#d9574f", "#6f7fe0", "#8fb339", "#a8794a", "#e08bb0"],
    xaxis: axis("ULP, up to", { type: "category", dtick: 1, showgrid: false }),
    yaxis: axis("cases", {
      type: "log", range: [-0.3, top + 0.05], tickvals: decades.map((d) => 10 ** d), ticktext: decades.map(power),
    }),
  });
}

async function drawCharts(root, state) {
  const timeline = one("#timeline", root), map = one(".map", root), pairs = every(".pair", root);
  const data = await dataLoaded;
  if (timeline) drawTimeline(timeline, data.timeline);
  if (map && data.maps[state.get("finding")]) drawMap(map, data.maps[state.get("finding")]);
  for (const pair of pairs) {
    const { histograms, curves } = data.accuracy[state.get("kernel")][pair.dataset.direction];
    for (const element of every(".histogram", pair)) drawHistogram(element, histograms, data.buckets);
    for (const element of every(".curve", pair)) drawCurves(element, curves, data.binades);
  }
}
