// Plotly charts. Plotly's own toolbar is off: it cannot be used by keyboard, and it offers to upload the chart.

{
  const { createElement, createButton, createCheckbox, createSelect } = nucensus;
  const CONFIG = { displayModeBar: false, showSendToCloud: false, responsive: true, scrollZoom: false };

  // Plotly interprets tags in its labels.
  const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

  const drawChart = (element, { title, data, layout, has_legend: hasLegend }) => {
    const plot = createElement("div", { className: "plot" });
    const toolbar = createElement("div", { className: "toolbar" });
    for (const previousPlot of element.querySelectorAll(".plot")) Plotly.purge(previousPlot);
    element.replaceChildren(createElement("figcaption", {}, title), toolbar, plot);
    const sharedLayout = {
      showlegend: false,
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      font: { family: "system-ui, sans-serif", color: "#1d1b22" },
      plot_bgcolor: "#f5f3f8",
      margin: { l: 50, r: 10, t: 8, b: 40 },
    };
    Plotly.newPlot(plot, data, { ...sharedLayout, ...layout }, CONFIG);
    for (const [index, trace] of hasLegend ? data.entries() : []) {
      toolbar.append(
        createCheckbox(trace.meta, trace.marker.color, (visible) => Plotly.restyle(plot, { visible }, index)),
      );
    }
    const saveChart = async () => {
      const savedLayout = { ...plot.layout, title: { text: escapeLabel(title) }, showlegend: hasLegend, margin: {} };
      const size = { format: "png", width: 900, height: 600, scale: 2 };
      nucensus.saveImage(await Plotly.toImage({ data: plot.data, layout: savedLayout }, size), title);
    };
    toolbar.append(createButton("Save PNG", saveChart));
  };

  /** Draw one chart per class, with a box for each group and a point for each patient. */
  const drawGroupCharts = (element, { measurements, regions, classes, rows }) => {
    const grid = createElement("div", { className: "grid" });
    const figures = classes.map(() => grid.appendChild(createElement("figure", { className: "chart" })));
    const selection = { measurement: 0, region: 0 };
    const drawSelection = () => {
      const { key, title } = measurements[selection.measurement];
      const region = regions[selection.region];
      for (const [index, { name, color }] of classes.entries()) {
        const selected = rows.filter((row) => row.class === name && row.region === region && row[key] !== null);
        const trace = {
          type: "box",
          x: selected.map((row) => escapeLabel(row.group)),
          y: selected.map((row) => row[key]),
          text: selected.map((row) => escapeLabel(row.patient)),
          boxpoints: "all",
          pointpos: 0,
          jitter: 0.5,
          hoveron: "points",
          hovertemplate: "%{text}: %{y:,.4~r}<extra></extra>",
          fillcolor: "#fff",
          line: { color: "#5c5866", width: 1 },
          marker: { color, size: 9, line: { color: "#333", width: 1 } },
        };
        const layout = {
          xaxis: { type: "category", categoryorder: "category ascending", automargin: true },
          yaxis: { title: { text: title }, automargin: true },
        };
        drawChart(figures[index], { title: `${name}, region ${region}`, data: [trace], layout, has_legend: false });
      }
    };
    const createSelector = (label, key, options) =>
      createSelect(label, options, (index) => {
        selection[key] = index;
        drawSelection();
      });
    const titles = measurements.map(({ title }) => title);
    const selectors = [
      createSelector("Measurement", "measurement", titles),
      createSelector("Region", "region", regions),
    ];
    element.append(createElement("div", { className: "toolbar" }, ...selectors), grid);
    drawSelection();
  };

  nucensus.renderFigures(".chart", drawChart);
  nucensus.renderFigures(".group-charts", drawGroupCharts);
}
