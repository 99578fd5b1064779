// The live panel's custom elements: its charts, their data, its sections, its Copy buttons and its edit box.
// bokeh_link.py runs this after a private copy of BokehJS, which is `this.Bokeh`. charts.py describes the data.
const Bokeh = this.Bokeh;

const AXIS_COLOUR = "#878d94"; // readable on light and dark themes alike
const CHART_HEIGHT_PX = 150;
const AXIS_HEADROOM = 1.04; // so that a line at the top value is not cut in half
const OUTLINE_PX = 0.6; // an outline closes the gap between neighbouring bars
const OUTLINED_SHARE = 1 / 50; // of the axis; an outline would exaggerate a lower bar
const TIME_LABEL_PX = 70; // of the time axis for each label, on average
const ABOVE_ANY_AXIS = 1e5;
// The body of a function of `tick` and `unit`, which Bokeh compiles.
const TICK_LABEL_CODE = 'return `${+tick.toPrecision(6)} ${tick === 1 && unit === "cores" ? "core" : unit}`';

function findPanel(element) {
  return element.closest(".nbg-live");
}

// ipywidgets gives a view its classes only after attaching it, so an element that came with the view must wait longer.
function whenInPanel(element, action) {
  if (findPanel(element)) queueMicrotask(action);
  else setTimeout(action);
}

function appendElement(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

// The chart's title, legend and note. Stacked series have no legend here, as the breakdown below names the phases.
function appendCaption(parent, chart) {
  const caption = appendElement(parent, "div");
  caption.className = "nbg-caption";
  appendElement(caption, "b", chart.title);
  for (const series of chart.series) {
    if (series.shape === "stack") continue;
    const entry = appendElement(caption, "span");
    const swatch = appendElement(entry, "span", series.shape === "dashes" ? "╍" : "━");
    swatch.style.color = series.colour;
    entry.append(` ${series.name}`);
  }
  appendElement(caption, "span", chart.note);
}

function formatValue(value, unit) {
  if (value === null) return "n/a";
  return `${Number(value.toPrecision(3))} ${unit}`;
}

// A chart as two Bokeh tables: `bins` has a row for each bin, and `lines` a row for each end of a bin.
// A series' columns end in its index. Bokeh leaves a gap at NaN.
function toColumns(chart) {
  const bins = {
    left: chart.left,
    right: chart.right,
    time: chart.right.map((time) => formatValue(time, chart.time_unit)),
  };
  const lines = { x: chart.left.flatMap((left, bin) => [left, chart.right[bin]]) };
  let floors = chart.left.map(() => 0);
  chart.series.forEach((series, index) => {
    const heights = series.values.map((value) => value ?? NaN);
    const tops = heights.map((height, bin) => floors[bin] + height);
    bins[`text${index}`] = series.values.map((value) => formatValue(value, chart.unit));
    bins[`outline${index}`] = heights.map((height) => (height > chart.top * OUTLINED_SHARE ? OUTLINE_PX : 0));
    bins[`bottom${index}`] = floors;
    bins[`top${index}`] = tops;
    lines[`y${index}`] = heights.flatMap((height) => [height, height]);
    if (series.shape === "stack") floors = tops;
  });
  return { bins, lines };
}

// One chart's Bokeh figure. It is built once, and an update replaces only its data and the top of its axis.
class Plot {
  constructor(chart, timeRange) {
    const columns = toColumns(chart);
    this.bins = new Bokeh.ColumnDataSource({ data: columns.bins });
    this.lines = new Bokeh.ColumnDataSource({ data: columns.lines });
    this.ticker = new Bokeh.FixedTicker({ ticks: [] });
    this.figure = Bokeh.Plotting.figure({
      height: CHART_HEIGHT_PX,
      sizing_mode: "stretch_width",
      x_range: timeRange,
      y_range: new Bokeh.Range1d({ start: 0, end: 1 }),
      tools: [],
      toolbar_location: null,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      min_border_left: 54,
      min_border_right: 18, // or else Bokeh pushes the last label towards its neighbour
    });
    chart.series.forEach((series, index) => this.addSeries(series, index));
    this.addTools(chart);
    this.styleAxes(chart);
  }

  update(chart) {
    const columns = toColumns(chart);
    this.bins.data = columns.bins;
    this.lines.data = columns.lines;
    this.ticker.ticks = [0, chart.top / 2, chart.top];
    this.figure.y_range.end = chart.top * AXIS_HEADROOM;
  }

  addBars(properties) {
    const sides = { left: { field: "left" }, right: { field: "right" } };
    return this.figure.quad({ ...sides, source: this.bins, line_color: null, ...properties });
  }

  addSeries({ shape, colour }, index) {
    const bars = { bottom: { field: `bottom${index}` }, top: { field: `top${index}` }, fill_color: colour };
    if (shape === "stack") {
      this.addBars({ ...bars, line_color: colour, line_width: { field: `outline${index}` } });
      return;
    }
    if (shape === "area") {
      this.addBars({ ...bars, fill_alpha: 0.22 });
    }
    this.figure.line({
      x: { field: "x" },
      y: { field: `y${index}` },
      source: this.lines,
      line_color: colour,
      line_width: 1.8,
      line_dash: shape === "dashes" ? [5, 3] : [],
    });
  }

  addTools(chart) {
    // Invisible bars of full height, so that the tooltip appears anywhere above a bin.
    const hoverTarget = this.addBars({ bottom: 0, top: ABOVE_ANY_AXIS, fill_alpha: 0 });
    const values = chart.series.map((series, index) => [series.name, `@text${index}`]);
    const hover = new Bokeh.HoverTool({
      renderers: [hoverTarget],
      tooltips: [["time", "@time"], ...values],
      point_policy: "follow_mouse",
    });
    this.figure.add_tools(new Bokeh.BoxZoomTool({ dimensions: "width" }), hover);
  }

  styleAxes(chart) {
    const valueAxis = this.figure.yaxes[0];
    const timeAxis = this.figure.xaxes[0];
    styleAxis(timeAxis, chart.time_unit);
    timeAxis.major_label_policy = new Bokeh.NoOverlap({ min_distance: 8 });
    this.figure.properties.inner_width.change.connect(() => {
      timeAxis.ticker.desired_num_ticks = Math.max(3, Math.round(this.figure.inner_width / TIME_LABEL_PX));
    });
    styleAxis(valueAxis, chart.unit);
    valueAxis.ticker = this.ticker;
    this.figure.xgrids[0].grid_line_color = null;
    this.figure.ygrids[0].setv({ grid_line_color: AXIS_COLOUR, grid_line_alpha: 0.3, ticker: this.ticker });
  }
}

function styleAxis(axis, unit) {
  axis.setv({
    formatter: new Bokeh.CustomJSTickFormatter({ args: { unit }, code: TICK_LABEL_CODE }),
    axis_line_color: null,
    major_tick_line_color: null,
    minor_tick_line_color: null,
    major_tick_out: 0,
    major_label_text_color: AXIS_COLOUR,
    major_label_text_font: "system-ui, sans-serif",
  });
}

// All that `Plot.update` cannot change, as a string to compare.
function describeLayout(charts) {
  const layouts = charts.map((chart) => {
    const names = chart.series.map((series) => series.name);
    return [chart.title, chart.note, chart.unit, chart.time_unit, names];
  });
  return JSON.stringify(layouts);
}

// The charts, placed once in each view of a panel. Dragging zooms all of them; a double click follows the run again.
class ChartsElement extends HTMLElement {
  connectedCallback() {
    this.ondblclick = () => {
      this.layout = undefined; // rebuild, as Bokeh's own reset would go back to the ranges of an earlier update
      setTimeout(() => this.draw());
    };
    this.draw();
  }

  disconnectedCallback() {
    this.clear();
  }

  clear() {
    this.views?.then((views) => [...views].forEach((view) => view.remove()));
    this.replaceChildren();
    this.plots = undefined;
    this.views = undefined;
    this.layout = undefined;
    this.removeAttribute("drawn");
  }

  draw() {
    const feed = findPanel(this)?.querySelector("nbg-feed");
    if (!feed) return;
    const charts = JSON.parse(feed.textContent);
    const layout = describeLayout(charts);
    if (layout !== this.layout) {
      this.clear();
      this.layout = layout;
      this.build(charts);
    }
    this.followRun(charts[0].end);
    charts.forEach((chart, index) => this.plots[index].update(chart));
    // With this attribute set, panel.css hides the fallback pictures.
    const latestTime = Math.max(0, ...charts.flatMap((chart) => chart.right));
    this.setAttribute("drawn", latestTime);
  }

  build(charts) {
    this.runEnd = charts[0].end;
    this.timeRange = new Bokeh.Range1d({ start: 0, end: this.runEnd });
    const containers = charts.map((chart) => this.appendContainer(chart));
    this.plots = charts.map((chart) => new Plot(chart, this.timeRange));
    const bokehDocument = new Bokeh.Document(); // one for all of the plots, as they share their time range
    for (const plot of this.plots) bokehDocument.add_root(plot.figure);
    this.views = Bokeh.embed.add_document_standalone(bokehDocument, containers[0], containers);
  }

  // Append a chart's caption, and return the element that its plot goes in.
  appendContainer(chart) {
    const frame = appendElement(this, "div");
    frame.title = "Drag to zoom; double-click to zoom out";
    appendCaption(frame, chart);
    const container = appendElement(frame, "div");
    container.style.height = `${CHART_HEIGHT_PX}px`;
    container.style.color = "#111"; // the tooltip's text, which is on white in every theme
    container.title = ""; // the frame's hint would cover the tooltip
    return container;
  }

  // Extend the time axis to the run's end, unless the reader has zoomed in.
  followRun(runEnd) {
    const isZoomed = this.timeRange.start !== 0 || this.timeRange.end !== this.runEnd;
    this.runEnd = runEnd;
    if (!isZoomed) this.timeRange.end = runEnd;
  }
}

// Holds the charts' data as its text. Each update replaces the element, which redraws the charts.
class FeedElement extends HTMLElement {
  connectedCallback() {
    whenInPanel(this, () => findPanel(this)?.querySelector("nbg-charts")?.draw());
  }
}

// Holds the collapsible sections. An update replaces the element, so the panel remembers which ones are open.
class SectionsElement extends HTMLElement {
  connectedCallback() {
    whenInPanel(this, () => this.restoreOpenSections());
  }

  restoreOpenSections() {
    const panel = findPanel(this);
    if (!panel) return;
    panel.isSectionOpen ??= {};
    for (const section of this.querySelectorAll("details")) {
      const key = section.dataset.key ?? section.firstElementChild.firstChild.textContent;
      section.open = panel.isSectionOpen[key] ?? section.open;
      section.ontoggle = () => {
        panel.isSectionOpen[key] = section.open;
      };
    }
  }
}

// A button that copies the element before it.
class CopyElement extends HTMLElement {
  connectedCallback() {
    if (this.firstChild) return;
    const button = appendElement(this, "button", "Copy");
    button.onclick = () => {
      // Unlike navigator.clipboard, this also works on a hub that is served over plain HTTP.
      getSelection().selectAllChildren(this.previousElementSibling);
      button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    };
  }
}

// Stands above the edit box, and gives that the attributes which its widget has no traits for.
class EditCaptionElement extends HTMLElement {
  connectedCallback() {
    whenInPanel(this, () => this.markArea());
  }

  markArea() {
    const area = this.closest(".nbg-edit");
    area?.setAttribute("data-lm-suppress-shortcuts", "true"); // Shift+Enter would run the cell, and end this panel
    area?.setAttribute("spellcheck", "false"); // which also keeps quotes straight on macOS
  }
}

customElements.define("nbg-charts", ChartsElement);
customElements.define("nbg-feed", FeedElement);
customElements.define("nbg-sections", SectionsElement);
customElements.define("nbg-copy", CopyElement);
customElements.define("nbg-edit-caption", EditCaptionElement);
