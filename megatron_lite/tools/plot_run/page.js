// The table, the controls and the charts of the page that page.py writes.
// Names come from users' files, so they enter the page only as text nodes, or escaped for Plotly.
"use strict";

const DASHES = ["solid", "dash", "dot", "dashdot"];
const BORDERS = ["solid", "dashed", "dotted", "double"];

const find = (selector) => document.querySelector(selector);
const data = JSON.parse(find("#data").textContent);
const chosen = new Map(Object.entries(data.view.metrics)); // a name or a pattern -> its metrics
const runs = data.runs.map((run, number) => ({
  ...run,
  number,
  curves: new Map(run.curves),
  rowOfStep: new Map(run.counters.steps.map((step, row) => [step, row])),
  color: data.colors[number % data.colors.length],
  dashNumber: Math.floor(number / data.colors.length) % DASHES.length,
  isShown: true,
}));

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Plotly reads some HTML tags in its labels.
function escaped(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// The table

function buildTable() {
  const headings = data.table.map((column) => {
    const heading = element("th", { className: column.is_setting ? "setting" : "" });
    heading.append(element("button", { onclick: () => sortBy(column, heading) }, column.heading));
    return heading;
  });
  const all = element("input", { type: "checkbox", checked: true, ariaLabel: "Show all runs" });
  all.onchange = () => show(runs, all.checked);
  headings[0].prepend(all);
  find("thead").append(element("tr", {}, ...headings));
  runs.forEach(buildRow);
}

function buildRow(run) {
  const cells = data.table.map((column) => {
    const [text] = column.cells[run.number];
    return element("td", { title: text, className: column.is_setting ? "setting" : "" }, text);
  });
  run.checkbox = element("input", { type: "checkbox", checked: true });
  run.checkbox.onchange = () => show([run], run.checkbox.checked);
  const swatch = element("span", { className: "swatch" });
  swatch.style.borderTopColor = run.color;
  swatch.style.borderTopStyle = BORDERS[run.dashNumber];
  cells[0].replaceChildren(element("label", {}, run.checkbox, swatch, run.name));

  run.row = element("tr", {}, ...cells);
  run.row.onmouseenter = () => highlight(run);
  run.row.onmouseleave = () => highlight(null);
  find("tbody").append(run.row);
}

function sortBy(column, heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";

  const sorted = [...runs].sort((one, other) => {
    const [text, number] = column.cells[one.number];
    const [otherText, otherNumber] = column.cells[other.number];
    if (number !== null && otherNumber !== null) return direction * (number - otherNumber);
    if (number !== null) return -1; // a run with no number comes last, either way
    if (otherNumber !== null) return 1;
    return direction * text.localeCompare(otherText, "en", { numeric: true });
  });
  find("tbody").append(...sorted.map((run) => run.row));
}

function show(someRuns, isShown) {
  for (const run of someRuns) {
    run.isShown = isShown;
    run.checkbox.checked = isShown;
    run.row.classList.toggle("hidden", !isShown);
  }
  draw();
}

// Fade the other runs' curves. This sets styles, since a redraw would lag behind the pointer.
function highlight(run) {
  for (const trace of document.querySelectorAll(".scatterlayer .trace")) {
    const isFaded = run?.isShown && !trace.getAttribute("class").includes(`run${run.number}x`);
    trace.style.opacity = isFaded ? 0.12 : 1;
  }
}

function buildNotices() {
  const items = runs.flatMap((run) =>
    run.notices.map((notice) => element("li", {}, element("b", {}, run.name), `: ${notice}`)),
  );
  find("#notices").hidden = items.length === 0;
  find("#notices summary").append(`Notices (${items.length})`);
  for (const item of items) find("#notices ul").append(item);
}

// The controls

function buildControls() {
  for (const [axis, title] of Object.entries(data.axes)) {
    const disabled = runs.some((run) => !(axis in run.counters));
    find("#axis").append(element("option", { value: axis, disabled }, title));
  }
  find("#axis").value = data.view.axis;
  find("#log-x").checked = data.view.log_x;
  find("#log-y").checked = data.view.log_y;
  find("#smooth").value = data.view.smooth;
  for (const id of ["#axis", "#log-x", "#log-y", "#smooth"]) find(id).onchange = draw;

  const offers = offeredMetrics();
  const menu = find("#add");
  for (const name of offers.keys()) menu.append(element("option", { value: name }, name));
  menu.onchange = () => {
    chosen.set(menu.value, offers.get(menu.value));
    menu.value = "";
    draw();
    find("#panels").lastChild?.scrollIntoView({ block: "nearest" });
  };
}

// The menu's entries with their metrics. A family, such as "grad norm/layer 3", has one entry.
function offeredMetrics() {
  const offers = new Map();
  for (const metric of data.metrics) {
    const name = metric.includes("/") ? `${metric.split("/")[0]}/*` : metric;
    offers.set(name, [...(offers.get(name) ?? []), metric]);
  }
  return offers;
}

function listChosen() {
  const buttons = [...chosen.keys()].map((name) => {
    const remove = () => {
      chosen.delete(name);
      draw();
    };
    return element("button", { title: "Remove", onclick: remove }, name);
  });
  find("#chosen").replaceChildren(...buttons);
}

// The charts

// The mean over a window around each point, as `Curve.smoothed` takes it for a picture.
function smoothed({ steps, values }, width) {
  let start = 0;
  let end = 0;
  return steps.map((step) => {
    const reach = Math.min(Math.floor(width / 2), step - steps[0]);
    while (steps[start] < step - reach) start++;
    while (steps[end] <= step + reach) end++;
    const near = values.slice(start, end);
    return near.includes(null) ? null : near.reduce((sum, x) => sum + x) / near.length;
  });
}

function traceOf(run, metric, label, color) {
  const curve = run.curves.get(metric);
  const width = find("#smooth").valueAsNumber;
  let { steps, values } = curve;
  if (width > 1 && !run.scores.includes(metric)) {
    values = smoothed(curve, width);
  } else if (curve.lows) {
    steps = steps.flatMap((step) => [step, step]);
    values = curve.highs.flatMap((high, row) => [high, curve.lows[row]]);
  }
  const positions = run.counters[find("#axis").value];
  return {
    uid: `run${run.number}x${data.metrics.indexOf(metric)}`, // which ends up in a class's name
    x: steps.map((step) => positions[run.rowOfStep.get(step)]),
    y: values,
    customdata: steps,
    name: escaped(label),
    mode: steps.length < data.few_points ? "lines+markers" : "lines",
    line: { color, width: 1.4, dash: DASHES[run.dashNumber] },
    marker: { color, size: 4 },
    hovertemplate: "<b>%{fullData.name}</b><br>%{y:.5~g} at step %{customdata}<extra></extra>",
  };
}

// One metric of every run. The training loss has the validation losses as circles.
function panelOfRuns(shown, metric) {
  const traces = [];
  let title = metric;
  for (const run of shown) {
    if (run.curves.has(metric)) traces.push(traceOf(run, metric, run.name, run.color));
    for (const score of run.scores) {
      if (metric !== data.loss || !score.startsWith(data.validation)) continue;
      const marker = { color: run.color, size: 7, symbol: "circle-open" };
      const trace = traceOf(run, score, `${run.name}: ${score}`, run.color);
      traces.push({ ...trace, mode: "markers", marker });
      title = `${metric} (circles: validation)`;
    }
  }
  return { title, traces, hasLegend: false };
}

// Several metrics of one run, such as one of each layer, with colours in their order.
function panelOfMetrics(run, pattern, metrics) {
  const own = metrics.filter((metric) => run.curves.has(metric));
  const families = new Set(own.map((metric) => metric.split("/")[0]));
  const traces = own.map((metric, number) => {
    const label = families.size === 1 ? metric.slice(metric.indexOf("/") + 1) : metric;
    const hue = 260 * (1 - number / Math.max(own.length - 1, 1));
    return traceOf(run, metric, label, `hsl(${Math.round(hue)}, 70%, 45%)`);
  });
  return { title: `${pattern} of ${run.name}`, traces, hasLegend: true };
}

function layoutOf({ title, hasLegend }) {
  const labels = { exponentformat: "e", minexponent: 5, minorloglabels: "complete" };
  const axis = { ...labels, gridcolor: "#eaeef2", zeroline: false };
  return {
    margin: { l: 64, r: 12, t: 24, b: 44 },
    font: { family: "system-ui, sans-serif" },
    showlegend: hasLegend,
    hovermode: "closest",
    xaxis: {
      ...axis,
      type: find("#log-x").checked ? "log" : "linear",
      title: { text: data.axes[find("#axis").value] },
    },
    yaxis: {
      ...axis,
      type: find("#log-y").checked ? "log" : "linear",
      rangemode: title.endsWith(" per second") ? "tozero" : "normal",
    },
  };
}

function draw() {
  const shown = runs.filter((run) => run.isShown);
  const panels = [...chosen].flatMap(([pattern, metrics]) => {
    if (shown.length === 1 && metrics.length > 1) return panelOfMetrics(shown[0], pattern, metrics);
    return metrics.map((metric) => panelOfRuns(shown, metric));
  });
  for (const chart of document.querySelectorAll(".chart")) Plotly.purge(chart);

  // A chart takes its width from the grid, so every panel is placed before any is drawn.
  const sections = panels.map(({ title }) =>
    element("section", {}, element("h2", {}, title), element("div", { className: "chart" })),
  );
  find("#panels").replaceChildren(...sections);
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  panels.forEach((panel, number) => {
    const config = { responsive: true, displaylogo: false, modeBarButtons };
    Plotly.newPlot(sections[number].lastChild, panel.traces, layoutOf(panel), config);
  });
  listChosen();
}

buildTable();
buildNotices();
buildControls();
draw();
