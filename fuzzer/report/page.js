"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const style = getComputedStyle(document.documentElement);
const DTYPE_COLOURS = {
  float32: "#1f6fb2", float16: "#e07b00", bfloat16: "#2e7d4f", float64: "#7b52ab",
  float8_e4m3fn: "#a5523a", float8_e5m2: "#c2409a",
};
const LEAST_ULPS = 0.01; // where an exact result is drawn

// Plotly reads tags in its labels.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function plot(element, traces, layout, ifEmpty = "") {
  const hidden = { visible: false };
  const empty = { xaxis: hidden, yaxis: hidden, annotations: [{ text: ifEmpty, showarrow: false }] };
  const base = {
    margin: { l: 60, r: 10, t: 10, b: 45 },
    font: { family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    showlegend: true,
  };
  const settings = { displayModeBar: false, responsive: true };
  Plotly.react(element, traces, { ...base, ...(traces.length ? layout : empty) }, settings);
}

const titled = (text, rest = {}) => ({ title: { text }, ...rest });

function setUpFindings(table) {
  const bodies = [...table.tBodies];

  function filter() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    for (const body of bodies) {
      const { id, places, severity, status } = body.dataset;
      const text = `${body.rows[0].textContent} ${id} ${places}`.toLowerCase();
      body.hidden = !(
        words.every((word) => text.includes(word)) &&
        ["", severity].includes(byId("severity").value) &&
        ["", status].includes(byId("status").value)
      );
    }
    byId("shown").textContent = `${bodies.filter((b) => !b.hidden).length} of ${bodies.length}`;
  }

  function sortBy(header) {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = (a, b) =>
      "key" in a.dataset ? a.dataset.key - b.dataset.key : a.textContent.localeCompare(b.textContent);
    const cell = (body) => body.rows[0].cells[header.cellIndex];
    table.append(...bodies.toSorted((a, b) => sign * compare(cell(a), cell(b))));
  }

  function toggle(body) {
    const [row, detail] = body.rows;
    detail.hidden = !detail.hidden;
    row.querySelector("button").ariaExpanded = !detail.hidden;
    const map = data.maps[body.dataset.id];
    if (map && !detail.hidden) drawMap(detail.querySelector(".map"), map);
  }

  for (const id of ["search", "severity", "status"]) byId(id).oninput = byId(id).onchange = filter;
  for (const header of table.tHead.rows[0].cells) header.onclick = () => sortBy(header);
  for (const body of bodies) body.rows[0].onclick = () => toggle(body);
  filter();
}

function drawMap(element, { wrong, steps, shape }) {
  const gap = wrong[0].length <= 64 ? 1 : 0;
  const trace = {
    type: "heatmap", z: wrong, zmin: 0, zmax: 1, dy: steps[0], dx: steps[1], xgap: gap, ygap: gap,
    colorscale: [[0, "#bfe3cb"], [1, style.getPropertyValue("--error")]],
    showscale: false, hovertemplate: "row %{y}, column %{x}<extra></extra>",
  };
  const whole = (count) => ({ showgrid: false, zeroline: false, ...(count < 12 && { dtick: 1 }) });
  plot(element, [trace], {
    height: 80 + Math.min(22 * wrong.length, 200),
    width: Math.min(element.parentElement.clientWidth - 30, 340 + 22 * wrong[0].length),
    paper_bgcolor: "transparent", showlegend: false,
    xaxis: titled(`the wrong elements of [${shape.join(", ")}], in red`, whole(wrong[0].length)),
    yaxis: { autorange: "reversed", ...whole(wrong.length) },
  });
}

function drawTimeline() {
  const [start, end] = data.timeline.ends;
  const traces = Object.entries(data.timeline.found)
    .filter(([, times]) => times.length)
    .map(([severity, times]) => ({
      name: severity, mode: "lines", x: [start, ...times, end],
      y: [0, ...times.map((_, i) => i + 1), times.length],
      line: { shape: "hv", color: style.getPropertyValue(`--${severity}`) },
    }));
  plot("timeline", traces, { xaxis: titled("UTC"), yaxis: titled("findings", { rangemode: "tozero" }) });
}

function drawAccuracy() {
  const { curves, histograms } = data.targets[byId("target").value] ?? { curves: [], histograms: {} };
  const several = new Set(curves.map((curve) => curve.name)).size > 1;
  const nameOf = (c) => asText(`${c.dtype}${several ? ` ${c.name}` : ""}${c.is_sample ? ", sampled" : ""}`);
  const lines = curves.flatMap((curve) =>
    ["positive", "negative"].map((sign, i) => {
      const half = (values) => values.slice((i * values.length) / 2, ((i + 1) * values.length) / 2);
      return {
        name: nameOf(curve), legendgroup: nameOf(curve), showlegend: !i, mode: "lines",
        x: half(data.binades[curve.dtype]),
        y: half(curve.ulps).map((ulps) => (ulps === null ? null : Math.max(ulps, LEAST_ULPS))),
        line: { shape: "hv", width: 1.5, dash: i ? "dot" : "solid", color: DTYPE_COLOURS[curve.dtype] },
        hovertemplate: `%{y} ULP on ${sign} inputs from %{x:.3g}`,
      };
    }),
  );
  const logarithmic = { type: "log", exponentformat: "power" };
  plot("curve", lines, {
    xaxis: titled("size of the input; dotted where it is negative", logarithmic),
    yaxis: titled("ULP", logarithmic),
  }, "Only a pointwise op that was swept has this.");
  const bars = Object.entries(histograms).map(([dtype, counts]) => ({
    type: "bar", name: asText(dtype), x: data.buckets, y: counts, marker: { color: DTYPE_COLOURS[dtype] },
  }));
  plot("histogram", bars, {
    xaxis: titled("ULP", { type: "category" }), yaxis: titled("cases", { type: "log", dtick: 1 }),
  }, "No values were compared.");
}

function setUpAccuracy(select) {
  const names = Object.keys(data.targets);
  select.append(...names.map((name) => new Option(name, name)));
  const swept = names.filter((name) => data.targets[name].curves.length);
  const faulty = [...document.querySelectorAll('#grid [data-state="error"]')].map((c) => c.dataset.target);
  select.value = faulty.find((name) => swept.includes(name)) ?? swept[0] ?? names[0];
  select.onchange = drawAccuracy;
  byId("grid").onclick = ({ target: { dataset } }) => {
    if (!names.includes(dataset.target)) return;
    select.value = dataset.target;
    drawAccuracy();
    byId("accuracy").scrollIntoView();
  };
  drawAccuracy();
}

if (byId("findings")) {
  setUpFindings(byId("findings"));
  drawTimeline();
}
setUpAccuracy(byId("target"));
