// The address holds all that the reader has chosen, and the page follows it.

const FILTERS = ["q", "severity", "cause", "status", "sort", "all", "kernels"];
const [overview, view] = [one("#overview"), one("#view")];
const verdict = document.title;
const templates = every("template");
let leftBy = null; // the link by which the overview was left

const stateOf = (hash = location.hash) => new URLSearchParams(hash.slice(1));

const keepPlace = () => history.replaceState({ top: scrollY }, "");

function choose(name, value) {
  const state = stateOf();
  state.delete("at");
  if (value) state.set(name, value);
  else state.delete(name);
  history.replaceState(null, "", `#${state}`);
  list(state);
}

function list(state) {
  listFindings(state);
  listKernels(state);
  fit(overview);
}

function fit(root) {
  fitTables(root);
  for (const table of every("[data-arrows]", root)) giveTabStop(table);
}

function show() {
  const state = stateOf();
  const kind = ["finding", "kernel"].find((name) => state.has(name));
  const wasAway = overview.hidden;
  if (kind && !wasAway) leftBy = document.activeElement;
  for (const chart of every(".js-plotly-plot", view)) Plotly.purge(chart);
  view.replaceChildren();
  [overview.hidden, view.hidden] = [Boolean(kind), !kind];
  if (kind) showView(kind, state);
  else showOverview(state, wasAway);
  drawCharts(kind ? view : overview, state);
}

function showOverview(state, wasAway) {
  document.title = verdict;
  for (const control of every("[name]", overview)) control.value = state.get(control.name) ?? "";
  list(state);
  const heading = every("h2", overview).find((each) => each.id === state.get("at"));
  if (history.state) {
    if (wasAway) leftBy?.focus({ preventScroll: true });
    scrollTo(0, history.state.top);
  } else if (heading) {
    heading.focus({ preventScroll: true });
    heading.scrollIntoView();
  } else scrollTo(0, 0);
}

function showView(kind, state) {
  const name = state.get(kind);
  const template = templates.find((each) => each.dataset[kind] === name);
  if (!template) return view.append(`This report has no ${kind} "${name}".`);
  view.append(template.content.cloneNode(true));
  document.title = `ulpfuzz: ${one("h1", view).textContent}`;
  if (kind === "finding") fillScript(name);
  else if (findingsOf(name)) one(".no-findings", view).replaceWith(findingsOf(name));
  fit(view);
  scrollTo(0, 0);
  one("h1", view).focus();
  for (const row of every(".coverage tbody tr", view)) {
    row.ariaCurrent = ["direction", "dtype"].every((key) => row.dataset[key] === state.get(key)) || null;
  }
  one("[aria-current]", view)?.scrollIntoView({ block: "nearest" });
}

async function fillScript(finding) {
  const [text, copy, save, status] = [".script", ".copy", ".save", "[role=status]"].map((s) => one(s, view));
  if (!text) return;
  text.textContent = (await dataLoaded).scripts[finding];
  save.href = URL.createObjectURL(new Blob([text.textContent], { type: "text/x-python" }));
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text.textContent);
      status.textContent = "Copied.";
    } catch {
      getSelection().selectAllChildren(text); // a page from plain http has no clipboard
      status.textContent = "The browser refused. It is selected, so copy it as any text.";
    }
  };
}

// A link keeps the filters, unless it brings its own.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const next = stateOf(link.getAttribute("href"));
  if (!FILTERS.some((name) => next.has(name))) {
    for (const [name, value] of stateOf()) if (FILTERS.includes(name)) next.set(name, value);
  }
  keepPlace();
  history.pushState(null, "", `#${next}`);
  show();
});

for (const control of every("[name]", overview)) {
  control.oninput = () => choose(control.name, control.value);
}
for (const button of every("#finding-list th button")) {
  const name = button.textContent;
  button.onclick = () => choose("sort", stateOf().get("sort") === name ? `-${name}` : name);
}
one("#more")?.addEventListener("click", () => {
  choose("all", "1");
  one("a", one("#finding-list tbody").rows[FIRST_ROWS]).focus();
});

let width = innerWidth; // on a phone the height changes with every scroll
function redraw() {
  const root = overview.hidden ? view : overview;
  width = innerWidth;
  fit(root);
  drawCharts(root, stateOf());
}

history.scrollRestoration = "manual";
addEventListener("popstate", show);
addEventListener("beforeunload", keepPlace);
addEventListener("resize", () => width === innerWidth || redraw());
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
show();
