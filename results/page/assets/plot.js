// One chart of curves. uPlot gives the axes, the pointer and the selection. Each line has steps of its own, which
// uPlot's series cannot, so the lines are drawn here. On a log axis, uPlot's scale holds the exponents.

const PLOT_PX = 230, TIP_ROWS = 8, FAR_PX = 1e5;
const CROWDED_LINES = 30;  // a chart with more has thin lines and no bands
const CLOCK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
const plots = new Set();
const darkness = matchMedia("(prefers-color-scheme: dark)");
const cssColour = name => getComputedStyle(document.documentElement).getPropertyValue(name);

// `chart` has lines, x and y ranges, isLog, unit, height, the key of the highlighted line, and onZoom.
function showPlot(node, chart) {
  const plot = node.plot ??= newPlot(node, chart), size = {width: node.clientWidth, height: chart.height};
  const before = plot.chart;
  plot.chart = chart;
  if (size.width !== plot.u.width || size.height !== plot.u.height) plot.u.setSize(size);
  if (before !== chart) plot.u.setData([chart.x, chart.y]);
}

function dropPlots() {
  for (const plot of plots) if (!plot.node.isConnected && plots.delete(plot)) plot.u.destroy();
}

function newPlot(node, chart) {
  const plot = {node, chart, tip: document.createElement("div"), dot: document.createElement("i")};
  const axis = {stroke: () => cssColour("--quiet"), font: `11px ${cssColour("--sans")}`, ticks: {show: false}, gap: 4};
  const grid = {stroke: () => cssColour("--rule"), width: 1};
  plot.u = new uPlot({
    width: node.clientWidth, height: chart.height, legend: {show: false}, padding: [8, 14, 0, 0],
    cursor: {y: false, points: {show: false}, drag: {x: true, y: false, setScale: false, dist: 6}},
    scales: {x: {time: false, range: () => plot.chart.x}, y: {range: () => plot.chart.y}},
    series: [{}, {paths: () => null, points: {show: false}}],
    axes: [{
      ...axis, size: 24, grid: {show: false}, border: {show: true, stroke: () => cssColour("--firm"), width: 1},
      splits: u => ticks(plot.chart.x, u.width / 100, plot.chart.unit),
      values: (u, marks) => marks.map(plot.chart.unit === "time" ? spellSeconds : spellTick),
    }, {
      ...axis, grid, size: (u, labels) => Math.max(44, 12 + 7 * Math.max(0, ...(labels ?? []).map(each => each.length))),
      splits: () => plot.chart.isLog ? logTicks(plot.chart.y) : ticks(plot.chart.y, 5),
      values: (u, marks) => marks.map(mark => spellTick(plot.chart.isLog ? 10 ** mark : mark)),
    }],
    hooks: {draw: [u => drawLines(u, plot.chart)], setCursor: [u => showValues(u, plot)], setSelect: [u => {
      const {left, width} = u.select;
      if (width > 0) plot.chart.onZoom([u.posToVal(left, "x"), u.posToVal(left + width, "x")]);
      u.setSelect({width: 0, height: 0}, false);
    }]},
  }, [chart.x, chart.y], node);
  plot.tip.className = "tip";
  plot.dot.className = "dot";
  plot.tip.hidden = plot.dot.hidden = true;
  plot.u.over.append(plot.tip, plot.dot);
  plot.u.over.ondblclick = () => plot.chart.onZoom(null);
  node.onkeydown = event => onPlotKey(event, plot);
  node.onblur = () => plot.u.setCursor({left: -10, top: -10});
  plots.add(plot);
  return plot;
}

function ticks([low, high], about, unit) {
  const least = (high - low) / Math.max(2, about), decade = 10 ** Math.floor(Math.log10(least));
  const round = [1, 2, 5, 10].map(digit => digit * decade).find(each => each >= least * 0.8);
  const step = unit === "time" && least > 1 ? CLOCK_STEPS.find(each => each >= least) ?? 86400 * Math.ceil(least / 86400) : round;
  const marks = Array.from({length: 30}, (_, n) => (Math.ceil(low / step) + n) * step).filter(mark => mark <= high);
  return unit && unit !== "time" && high - low > 2 ? marks.filter(Number.isInteger) : marks;
}

function logTicks([low, high]) {
  if (high - low < 0.8) return ticks([10 ** low, 10 ** high], 5).map(Math.log10);
  const stride = Math.ceil((high - low) / 7), digits = high - low < 2.5 ? [1, 2, 5] : [1];
  const exponents = Array.from({length: 10}, (_, n) => Math.floor(low) + n * stride);
  return exponents.flatMap(each => digits.map(digit => each + Math.log10(digit))).filter(each => each >= low && each <= high);
}

function spellTick(number) {
  const [size, suffix] = [[1e6, "M"], [1e3, "k"]].find(([each]) => Math.abs(number) >= each && Math.abs(number) < each * 1e3) ?? [1, ""];
  return spellNumber(number / size, 9) + suffix;
}

const heightOf = (chart, y) => y === null || (chart.isLog && y <= 0) ? null : chart.isLog ? Math.log10(y) : y;

function drawLines(u, chart) {
  const {ctx, bbox: {left, top, width, height}} = u, [x0, x1] = chart.x, [y0, y1] = chart.y, ratio = uPlot.pxRatio;
  const across = x => left + Math.max(-FAR_PX, Math.min(FAR_PX, (x - x0) / (x1 - x0) * width));
  const up = y => top + height - Math.max(-FAR_PX, Math.min(FAR_PX, (y - y0) / (y1 - y0) * height));
  const isCrowded = chart.lines.length > CROWDED_LINES, fade = line => !chart.highlighted || line.key === chart.highlighted ? 1 : 0.15;
  const colours = new Map([...new Set(chart.lines.map(line => line.colour.name))].map(name => [name, cssColour(name)]));
  ctx.save();
  ctx.beginPath();
  ctx.rect(left, top, width, height);
  ctx.clip();
  ctx.lineJoin = isCrowded ? "bevel" : "round";
  for (const line of chart.lines.filter(each => each.spread && !isCrowded)) {
    ctx.globalAlpha = 0.16 * fade(line);
    ctx.fillStyle = colours.get(line.colour.name);
    for (const stretch of stretchesOf(line.x.length, at => line.spread[at] !== null && heightOf(chart, line.y[at]) !== null)) {
      const edge = (at, sign) => ctx.lineTo(across(line.x[at]), up(heightOf(chart, line.y[at] + sign * line.spread[at]) ?? y0));
      ctx.beginPath();
      stretch.forEach(at => edge(at, 1));
      stretch.reverse().forEach(at => edge(at, -1));
      ctx.fill();
    }
  }
  for (const line of [...chart.lines].reverse()) {  // the first on top
    const isDense = isCrowded || line.x.length > 300;  // a line wider than a pixel takes many times as long to draw
    ctx.globalAlpha = fade(line) * (isCrowded && !chart.highlighted ? 0.7 : 1);
    ctx.strokeStyle = ctx.fillStyle = colours.get(line.colour.name);
    ctx.lineWidth = isCrowded ? 1 : (isDense || line.isThin ? 1 : 1.75) * ratio;
    ctx.setLineDash(isCrowded ? [] : line.colour.dashes.map(each => each * ratio));
    ctx.beginPath();
    for (const stretch of stretchesOf(line.x.length, at => heightOf(chart, line.y[at]) !== null)) {
      const x = across(line.x[stretch[0]]), y = up(heightOf(chart, line.y[stretch[0]]));
      if (stretch.length === 1) ctx.fillRect(x - 1.5 * ratio, y - 1.5 * ratio, 3 * ratio, 3 * ratio);
      ctx.moveTo(x, y);
      for (const at of stretch) ctx.lineTo(across(line.x[at]), up(heightOf(chart, line.y[at])));
    }
    ctx.stroke();
  }
  ctx.restore();
}

// The unbroken stretches of the indexes that pass.
function stretchesOf(length, passes) {
  const stretches = [[]];
  for (let at = 0; at < length; at++) {
    if (passes(at)) stretches.at(-1).push(at);
    else if (stretches.at(-1).length) stretches.push([]);
  }
  return stretches.filter(stretch => stretch.length);
}

function nearest(xs, x) {
  let low = 0, high = xs.length - 1;
  while (high - low > 1) xs[(low + high) >> 1] < x ? low = (low + high) >> 1 : high = (low + high) >> 1;
  return x - xs[low] < xs[high] - x ? low : high;
}

function showValues(u, {chart, tip, dot}) {
  const {left, top} = u.cursor, x = u.posToVal(left, "x"), reach = (chart.x[1] - chart.x[0]) / 25;
  const found = left < 0 ? [] : chart.lines.filter(line => x > line.x[0] - reach && x < line.x.at(-1) + reach).map(line => {
    const at = nearest(line.x, x), height = heightOf(chart, line.y[at]);
    return {line, at, gap: height === null ? FAR_PX : Math.abs(u.valToPos(height, "y") - top), height};
  }).sort((a, b) => a.gap - b.gap);
  tip.hidden = dot.hidden = !found.length;
  if (!found.length) return;
  const [near] = found, place = near.line.x[near.at], spellX = each => chart.unit === "time" ? spellSeconds(each) : count(each);
  const shown = found.slice(0, TIP_ROWS).sort((a, b) => b.line.y[b.at] - a.line.y[a.at]);
  patch(tip, [h("b", chart.unit === "time" ? "after " : `${chart.unit} `, spellX(place)), h("table", shown.map(({line, at}) => {
    const seeds = line.seeds?.[at] ?? line.n;
    const asides = [line.spread?.[at] != null && `± ${spellNumber(line.spread[at], 3)}`, seeds < line.planned && `${seeds}/${line.planned} seeds`,
      line.x[at] !== place && `at ${spellX(line.x[at])}`];
    return h("tr", {class: line === near.line && "near"}, h("td", swatch(line.colour), line.label),
      h("td.number", line.y[at] === null ? "NaN" : spellNumber(line.y[at])), h("td.quiet", asides.filter(Boolean).join(", ")));
  })), found.length > TIP_ROWS && h("small", `and ${count(found.length - TIP_ROWS)} more`)]);
  const box = u.over.getBoundingClientRect(), fitsRight = box.left + left + 14 + tip.offsetWidth < document.documentElement.clientWidth;
  tip.style.left = `${fitsRight ? left + 14 : Math.max(4 - box.left, left - 14 - tip.offsetWidth)}px`;
  dot.hidden = near.height === null || near.height < chart.y[0] || near.height > chart.y[1] || place < chart.x[0] || place > chart.x[1];
  Object.assign(dot.style, {left: `${u.valToPos(place, "x")}px`, top: `${u.valToPos(near.height, "y")}px`, background: near.line.colour.css});
}

const swatch = colour => h("i.swatch", {class: colour.dashes.length > 0 && "dashed", style: {color: colour.css}});

function zoomedIn([low, high], centre = (low + high) / 2) {
  return [(low + centre) / 2, (high + centre) / 2];
}

function onPlotKey(event, {u, chart}) {
  const width = u.over.clientWidth, step = {ArrowLeft: -1, ArrowRight: 1}[event.key];
  if (step) u.setCursor({left: Math.max(0, Math.min(width, u.cursor.left + step * width / 40)), top: u.over.clientHeight / 2});
  else if (event.key === "+") chart.onZoom(zoomedIn(chart.x, u.cursor.left < 0 ? undefined : u.posToVal(u.cursor.left, "x")));
  else if (event.key === "-") chart.onZoom(null);
  else return;
  event.preventDefault();
}
