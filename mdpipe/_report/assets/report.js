// Plots each section's charts. Names reach the page as textContent alone, here and in uPlot's legend.
(() => {
  const COLOURS = 8;
  const HEIGHT = 150;
  const NEAR_PX = 6;
  const MOST_IN_TIP = 6;
  const plots = [];

  // A function, so that each redraw reads the present colour scheme.
  const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(name);

  function add(parent, tag, className, text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  }

  function clock(seconds, step) {
    if (seconds < 120 || step < 1) return `${+seconds.toFixed(3)} s`;
    const two = (value) => String(Math.floor(value)).padStart(2, "0");
    return `${Math.floor(seconds / 3600)}:${two((seconds / 60) % 60)}:${two(seconds % 60)}`;
  }

  function drawDecisions(plot, times) {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.strokeStyle = colour("--muted")();
    ctx.lineWidth = devicePixelRatio;
    ctx.globalAlpha = times.length > 100 ? 0.25 : 0.7;
    ctx.setLineDash([3 * devicePixelRatio, 3 * devicePixelRatio]);
    ctx.beginPath();
    for (const x of new Set(times.map((time) => Math.round(plot.valToPos(time, "x", true))))) {
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      ctx.moveTo(x + 0.5, bbox.top);
      ctx.lineTo(x + 0.5, bbox.top + bbox.height);
    }
    ctx.stroke();
    ctx.restore();
  }

  function decisionsNear(plot, times, rows) {
    const near = rows.filter((_, at) => Math.abs(plot.valToPos(times[at], "x") - plot.cursor.left) <= NEAR_PX);
    const lines = near.slice(0, MOST_IN_TIP).map((row) => {
      const [time, , op, setting, change, reason] = [...row.cells].map((cell) => cell.textContent);
      return `${time}: ${op} ${setting} ${change}: ${reason}`;
    });
    if (near.length > MOST_IN_TIP) lines.push(`and ${near.length - MOST_IN_TIP} more`);
    return lines.join("\n");
  }

  function line(name, at, data, chart) {
    const op = data.ops.indexOf(name);
    const stroke = colour(op >= 0 ? `--line${op % COLOURS}` : at ? "--data" : "--text");
    return {
      label: name,
      stroke,
      // Pools of one size lie on top of each other, so the earlier ones are drawn wider.
      width: chart.whole ? 1.5 + Math.min(3, chart.lines.length - 1 - at) * 1.2 : 1.5,
      paths: uPlot.paths.stepped({ align: 1 }),
      points: { show: false },
      value: (_, value) => value ?? "",
    };
  }

  function plotChart(box, section, data, chart) {
    const tip = add(box, "div", "tip");
    const rows = [...section.querySelectorAll(".decisions tbody tr")];
    const axis = { stroke: colour("--muted"), font: "11px system-ui, sans-serif", ticks: { show: false } };
    const grid = { stroke: colour("--grid"), width: 1 };
    const seconds = [0.01, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800];
    const hours = [1, 2, 3, 6, 12, 24, 48, 120, 240, 720, 2400].map((count) => count * 3600);
    const options = {
      width: box.clientWidth - 20,
      height: HEIGHT,
      padding: [10, 18, 0, 0],
      cursor: {
        y: false,
        points: { show: false },
        sync: { key: section.id },
        // A value holds from its time until the next.
        dataIdx: (plot, _, at, time) => (at > 0 && plot.data[0][at] > time ? at - 1 : at),
      },
      legend: { markers: { width: 0, fill: (plot, at) => (at ? plot.series[at].stroke(plot, at) : null) } },
      scales: {
        x: { time: false },
        y: { range: (_, low, high) => [0, chart.unit === "%" ? 102 : (high || 1) * 1.1] },
      },
      axes: [
        {
          ...axis, grid, size: 24, space: 64, incrs: [...seconds, ...hours],
          values: (plot, ticks, _, space, step) => ticks.map((tick) => clock(tick, step)),
        },
        { ...axis, grid, size: 46, space: 24, ...(chart.whole && { incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500] }) },
      ],
      series: [{}, ...chart.lines.map(({ name }, at) => line(name, at, data, chart))],
      hooks: {
        drawAxes: [(plot) => drawDecisions(plot, data.decisions)],
        setCursor: [
          (plot) => (tip.textContent = plot.over.matches(":hover") ? decisionsNear(plot, data.decisions, rows) : ""),
        ],
      },
    };
    const plot = new uPlot(options, [data.times, ...chart.lines.map(({ values }) => values)], box);
    new ResizeObserver(() => plot.setSize({ width: box.clientWidth - 20, height: HEIGHT })).observe(box);
    return plot;
  }

  for (const holder of document.querySelectorAll(".charts")) {
    const data = JSON.parse(holder.firstElementChild.textContent);
    // All boxes first: the grid settles their width.
    const boxes = data.charts.map(({ title, unit }) => {
      const box = add(holder, "div", "chart");
      add(add(box, "h3", "", `${title} `), "small", "", unit);
      return box;
    });
    plots.push(...boxes.map((box, at) => plotChart(box, holder.closest("section"), data, data.charts[at])));
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
    for (const plot of plots) {
      plot.redraw();
      plot.root.querySelectorAll(".u-marker").forEach((marker, at) => {
        if (at) marker.style.background = plot.series[at].stroke(plot, at);
      });
    }
  });

  for (const holder of document.querySelectorAll(".settings")) {
    const button = add(holder, "button", "", "Copy");
    button.onclick = async () => {
      const code = holder.firstElementChild;
      try {
        await navigator.clipboard.writeText(code.textContent);
        button.textContent = "Copied";
      } catch {
        getSelection().selectAllChildren(code); // a page served without TLS has no clipboard
        button.textContent = "Selected";
      }
    };
  }
})();
