// The curves of the ticked rows: what to ask for, the lines' colours and labels, and each chart's range.

const COLOURS = 7, DASHES = [[], [6, 3], [2, 3]], LEGEND_KEYS = 21, MAX_CHARTS = 48;
const DIVERGED = 3;  // a line is an outlier if it goes beyond the median line by this many times that line's size
let highlighted = null;  // the key of the line that the legend points at

// Gives the rows that are drawn, their colours, and the section.
function curvesOf(model, runs) {
  const chosen = address.has("pick") ? address.getAll("pick").filter(id => model.byId.has(id)) : null;
  const zoom = Object.fromEntries(address.getAll("zoom").map(each => each.split(" "))
    .map(([low, high, ...name]) => [name.join(" "), [Number(low), Number(high)]]).filter(([, [low, high]]) => low < high));
  const asked = {
    runs: runs.map(run => run.key), names: address.getAll("curve"), zoom, seeds: address.has("seeds"),
    by_time: address.get("x") === "time", smooth: Number(address.get("smooth")) || 1,
    picks: chosen?.map(id => model.byId.get(id)).map(row => [row.run.key, row.name, row.kind === "point"]) ?? null,
  };
  const isMoving = runs.some(run => isGoing(run.head));
  const answer = source.get("curves", asked, {slot: `curves ${asked.runs}`, every: isMoving ? QUICK_MS : Infinity, stamp: isMoving || model});
  const picks = chosen ?? answer.data?.featured.map(([key, name]) => pointId(model, key, name)).filter(id => model.byId.has(id)) ?? [];
  const {lines, colours, keys} = memo("lines", [answer.data, model, picks.join("\n")], () => styled(answer.data?.lines ?? [], model, picks));
  return {picks, colours, view: curvesView(answer, answer.asked ?? asked, asked, lines, keys, picks, chosen)};
}

// A point has the colour that `labq plot` gives it, unless an earlier one here has taken that.
function styled(found, model, picks) {
  const picked = new Set(picks), rows = picks.map(id => model.byId.get(id)), points = [...new Set(rows.map(row => row.point))];
  const name = labeller(model, points), colours = new Map(), keys = new Map(), lines = [];
  let taken = new Set();
  const colourOf = (key, wish) => {
    if (!colours.has(key)) {
      if (taken.size === COLOURS) taken = new Set();
      while (taken.has(wish % COLOURS)) wish++;
      taken.add(wish %= COLOURS);
      colours.set(key, {name: `--line${wish}`, css: `var(--line${wish})`, dashes: DASHES[Math.floor(colours.size / COLOURS)] ?? []});
    }
    return colours.get(key);
  };
  const bySeed = points.length === 1 && new Set(found.map(line => line.seed)).size > 1;
  for (const row of bySeed ? [] : rows) colourOf(row.id, row.point.style);
  for (const line of found) {
    const point = model.byId.get(pointId(model, line.run, line.point)), job = line.job && jobId(model, line.run, line.job);
    if (!point || !(picked.has(point.id) || picked.has(job))) continue;
    const seed = line.seed ? `seed ${line.seed}` : "", isOwn = picked.has(job) || (bySeed && job);
    const key = picked.has(job) ? job : isOwn ? seed : point.id, title = bySeed && job ? "" : name(point);
    const label = [title, seed].filter(Boolean).join(", ") || "all jobs", colour = colourOf(key, colours.size);
    const note = isOwn ? "" : ["running", "pruned", "failed"].find(state => point.states[state]);
    if (!keys.has(key)) keys.set(key, {key, colour, note, rank: !isOwn && !model.isMany && point.rank, label: isOwn ? label : title || "all jobs"});
    lines.push({...line, key, label, colour, isThin: Boolean(job) && !isOwn && point.jobs.length > 1});
  }
  return {lines, colours, keys: [...keys.values()]};
}

// `drawn` is what the lines in hand were asked with, and `asked` what the controls say now.
function curvesView(answer, drawn, asked, lines, keys, picks, chosen) {
  const data = answer.data, isLog = address.has("log"), names = data?.names ?? [];
  const panels = memo("panels", [lines, isLog, address.has("whole"), JSON.stringify(asked.zoom), highlighted], () => panelsOf(lines, new Map(names), asked.zoom, isLog));
  const shown = [...new Set(panels.map(panel => panel.name))], smoothings = source.smoothings(asked.by_time);
  const outside = panels.reduce((sum, panel) => sum + panel.outside, 0);
  return h("section", {id: "curves", key: "curves", "aria-busy": answer.isStale},
    h("div.toolbar", h("h2", "Curves"),
      segmented("Lines", [[false, "Mean ± std"], [true, "Seeds"]], asked.seeds, seeds => choose({seeds})),
      segmented("Across", [[false, "Step"], [true, "Time"]], asked.by_time, isTime =>
        choose({x: isTime && "time", zoom: null, smooth: source.smoothings(isTime).includes(asked.smooth) && address.get("smooth")})),
      button("Log y", () => choose({log: !isLog}), {"aria-pressed": isLog}),
      select("Smoothing", smoothings.map(each => [String(each), each === 1 ? "none" : `${count(each)} values`]), String(asked.smooth),
        smooth => choose({smooth: smooth !== "1" && smooth}), {disabled: smoothings.length < 2}),
      (outside > 0 || address.has("whole")) && button("Fit outliers", () => choose({whole: !address.has("whole")}), {"aria-pressed": address.has("whole")}),
      chosen && button("Back to the best", () => choose({pick: null}), {class: "plain"}),
      names.length > 1 && chips("Metrics", names.map(([name]) => name), asked.names.length ? asked.names : shown, curve => choose({curve}))),
    waiting(answer, "the curves"),
    data && h("div", data.faults.map(remark)),
    data?.omitted > 0 && remark(`${counted(data.omitted, "ticked row")} ${source.isLive ? "did not fit: a thousand jobs are drawn at most" : "had no curves that fit in this file. `labq ui` draws any row"}.`),
    keys.length > 1 && h("ul.legend", keys.slice(0, LEGEND_KEYS).map(({key, colour, label, rank, note}) => h("li", {
      key, tabindex: 0, onmouseenter: () => highlight(key), onfocus: () => highlight(key), onmouseleave: () => highlight(null), onblur: () => highlight(null),
    }, swatch(colour), rank && h("small", `#${rank} `), label, note && h("small", ` (${note})`))),
    keys.length > LEGEND_KEYS && h("li.quiet", `and ${count(keys.length - LEGEND_KEYS)} more: point at a line for its name`)),
    data && !panels.length && !answer.error && h("div.card", emptyCurves(picks, chosen, drawn)),
    h("div.charts", layoutOf(panels, shown), panels.slice(0, MAX_CHARTS).map(panelView)),
    panels.length > MAX_CHARTS && h("p.caption", `${count(panels.length - MAX_CHARTS)} more charts are left out. Choose fewer metrics.`),
    panels.length > 0 && h("p.caption", "Drag to zoom, and double-click to go back. ",
      lines.length > CROWDED_LINES * panels.length && !drawn.seeds && "Bands are left out among so many lines. ", data.caption));
}

// With a few datasets or stages, each has a column and each metric a row.
function layoutOf(panels, names) {
  const across = new Set(panels.map(panel => panel.where)).size;
  const isAligned = across > 1 && across <= 4 && panels.length === across * names.length;
  return isAligned ? {class: "aligned", style: {"--across": across}} : {class: `of${Math.min(panels.length, 5)}`};
}

function highlight(key) {
  highlighted = key;
  redraw();
}

function emptyCurves(picks, chosen, asked) {
  if (!picks.length) return chosen ? notice("No row is ticked", "Tick points or jobs in the table to draw them.") : notice("No job has started yet");
  if (asked.by_time) return notice("These values have no times", "labq.log and TensorBoard record when a value came. A printed line does not, so draw it by step.");
  return notice("No curves", "A metric has a curve once a job has printed or logged it twice.");
}

function panelsOf(lines, directions, zooms, isLog) {
  const panels = new Map();
  for (const line of lines) {
    const id = `${line.name}\n${line.where}`;
    if (!panels.has(id)) panels.set(id, {id, name: line.name, where: line.where, lines: []});
    panels.get(id).lines.push(line);
  }
  const order = [...directions.keys()];
  return [...panels.values()].filter(panel => panel.lines.some(line => line.length > 1))
    .sort((a, b) => order.indexOf(a.name) - order.indexOf(b.name)).map((panel, _, all) => {
      const {lines, name} = panel, zoom = zooms[name]?.length ? zooms[name] : null;
      const x = zoom ?? widened([Math.min(...lines.map(line => line.x[0])), Math.max(...lines.map(line => line.x.at(-1)))], 0);
      const onZoom = range => choose({zoom: Object.entries({...zooms, [name]: range?.map(each => Number(each.toPrecision(9)))})
        .filter(([, each]) => each).map(([each, [low, high]]) => `${low} ${high} ${each}`)});
      const unit = [...new Set(lines.map(line => line.unit))].join(" or ");
      return {...panel, x, zoom, unit, isLog, highlighted, onZoom, height: all.length === 1 ? 1.3 * PLOT_PX : PLOT_PX, ...rangeOf(lines, x, isLog, directions.get(name))};
    });
}

function widened([low, high], share) {
  const size = Math.max(Math.abs(low), Math.abs(high)), margin = high - low > size * 1e-12 ? (high - low) * share : size / 10 || 1;
  return [low - margin, high + margin];
}

// The axis fits the usual lines. One that goes far beyond them, on a side that is not the better one, runs off the chart.
function rangeOf(lines, [from, to], isLog, isMoreBetter) {
  let hasGap = false, hasHidden = false;
  const ends = lines.map(line => {
    let low = Infinity, high = -Infinity;
    line.y.forEach((y, at) => {
      if ((line.x[at + 1] ?? line.x[at]) < from || (line.x[at - 1] ?? line.x[at]) > to) return;
      hasGap ||= y === null && line.seeds?.[at] !== 0;
      hasHidden ||= isLog && y !== null && y <= 0;
      if (y === null || (isLog && y <= 0)) return;
      const spread = lines.length > CROWDED_LINES ? 0 : line.spread?.[at] ?? 0;
      low = Math.min(low, isLog && y - spread < y / 2 ? y : y - spread);
      high = Math.max(high, y + spread);
    });
    return [low, high].map(each => Math.max(-1e300, Math.min(1e300, isLog && low <= high ? Math.log10(each) : each)));
  }).filter(([low, high]) => low <= high);
  if (!ends.length) return {y: [0, 1], outside: 0, hasGap, hasHidden};
  const middle = (ends.length - 1) >> 1;
  const floor = ends.map(([low]) => low).sort((a, b) => b - a)[middle], ceiling = ends.map(([, high]) => high).sort((a, b) => a - b)[middle];
  const size = Math.max(ceiling - floor, ...(isLog ? [1] : [Math.abs(ceiling), Math.abs(floor)]));
  const room = address.has("whole") || !size ? Infinity : DIVERGED * size;
  const lows = ends.map(([low]) => low).filter(low => isMoreBetter === false || low >= floor - room);
  const highs = ends.map(([, high]) => high).filter(high => isMoreBetter === true || high <= ceiling + room);
  const y = [Math.min(...lows, ceiling), Math.max(...highs, floor)];
  return {y: widened(y, 0.04), outside: ends.filter(([low, high]) => low < y[0] || high > y[1]).length, hasGap, hasHidden};
}

function panelView(panel) {
  const title = panel.name + (panel.where ? ` (${panel.where})` : ""), fewer = panel.lines.filter(line => line.n < line.planned).length;
  const notes = [
    panel.outside && `${counted(panel.outside, "line")} off the chart`, panel.hasGap && "gaps are NaN or infinite",
    panel.hasHidden && "values ≤ 0 are not shown", fewer && `${counted(fewer, "mean")} of fewer seeds`,
  ];
  return h("figure.card", {key: panel.id},
    h("figcaption", h("b", {title}, panel.name, panel.where && h("small", ` ${panel.where}`)),
      panel.zoom && button("Reset", () => panel.onZoom(null), {class: "plain"}),
      button("+", () => panel.onZoom(zoomedIn(panel.x)), {class: "plain", "aria-label": `Zoom into ${title}`, title: "Zoom in"})),
    h("div.plot", {
      isOpaque: true, tabindex: 0, role: "img", "aria-label": `${title}: ${counted(panel.lines.length, "line")}. Arrows read values, + and - zoom`,
      mount: node => showPlot(node, panel),
    }),
    h("p.axis-title", h("span.warning", notes.filter(Boolean).join("; ")), h("span", panel.unit === "time" ? "time since the first value" : panel.unit)));
}
