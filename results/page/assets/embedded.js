// The source of report.html's data: what results/page/writer.py put in the file. fetching.js has the same interface.

const stored = {};
const storedPart = name => stored[name] ??= JSON.parse(document.getElementById(`data-${name}`).textContent);

const source = {
  isLive: false,
  // Gives `data`, which is undefined until it is there, and `error`.
  get(name, asked) {
    return {data: name === "curves" ? memo("stored curves", [JSON.stringify(asked)], () => storedCurves(asked)) : storedPart(name)};
  },
  smoothings: isByTime => !isByTime && storedPart("curves")?.smoothings || [1],
  beginRound() {},
};

// The file has each line in each way that it can be drawn, so this only picks some out.
function storedCurves({picks, names, seeds, by_time, smooth}) {
  const curves = storedPart("curves") ?? {names: [], featured: [], lines: []};
  const featured = curves.featured.map(name => ["", name, true]), rows = picks ?? featured;
  const [points, jobs] = [true, false].map(kind => new Set(rows.filter(row => row[2] === kind).map(row => row[1])));
  const isWanted = line => jobs.has(line.job) || (points.has(line.point) && (line.is_alone || (line.job !== null) === seeds));
  const held = new Set(curves.lines.flatMap(line => [line.point, line.job]));
  return {
    names: curves.names, featured, faults: [], omitted: curves.lines.length && picks ? rows.filter(row => !held.has(row[1])).length : 0,
    lines: curves.lines.filter(line => line.by_time === by_time && line.smooth === smooth && isWanted(line) && (!names.length || names.includes(line.name))),
    caption: `Long curves are thinned, and keep their spikes.${curves.omitted_names ? ` ${counted(curves.omitted_names, "more metric")} did not fit.` : ""}`,
  };
}

const pageView = () => [runView([""])];

// The consumer rewrites the file of a live run. The address holds the view, and the browser the page's scroll.
if (isGoing(storedPart("head"))) {
  let touched = Date.now();
  for (const name of ["pointerdown", "pointermove", "keydown", "wheel"]) addEventListener(name, () => touched = Date.now());
  for (const [id, top] of history.state ?? []) scrolls.set(id, top);
  setInterval(() => {
    if (Date.now() - touched < 15000 || document.hidden || !getSelection().isCollapsed) return;
    history.replaceState([...scrolls], "");
    location.reload();
  }, 1000);
}
