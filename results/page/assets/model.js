// The rows of results/page/rows.py as objects, and their columns. Several runs make one table.
// A parameter's value is [label, text, number], and a figure is [number, text, aside].

const SORTED_INFINITY = 1e308;  // a figure's number in place of infinity, which JSON lacks

function modelOf(runs) {
  const model = {points: [], means: [], jobs: [], byId: new Map(), omitted: {points: 0, jobs: 0}};
  const params = new Map(), metrics = new Map(), shared = runs.map(run => new Map(run.head.shared));
  for (const {table} of runs) {
    for (const [name, label] of table.params) params.set(name, label);
    for (const [name, label] of table.metrics) metrics.set(name, label);
  }
  for (const name of shared.flatMap(each => [...each.keys()])) {
    if (name !== "dataset" && !params.has(name) && shared.some(each => each.get(name) !== shared[0].get(name))) params.set(name, name);
  }
  const names = [...params.keys()], metricNames = [...metrics.keys()];
  model.isMany = runs.length > 1;
  runs.forEach((run, at) => addRun(model, run, names, metricNames, shared[at]));
  // Every run has its best point at the top.
  const place = row => row.rank ?? Number.MAX_SAFE_INTEGER;
  if (model.isMany) for (const rows of [model.points, model.means, model.jobs]) rows.sort((a, b) => place(a) - place(b));
  for (const row of [...model.points, ...model.jobs]) model.byId.set(row.id, row);
  model.isRanked = runs.some(run => run.table.is_ranked);
  model.isAveraged = runs.some(run => run.table.is_averaged);
  // A column is sorted by its name. The user's names stay, as in `rank=8`, so labq's own columns give way.
  const free = name => params.has(name) || metrics.has(name) ? `labq.${name}` : name;
  model.own = Object.fromEntries(Object.entries(OWN_COLUMNS).map(([key, column]) => [key, {...column, name: free(column.name)}]));
  model.params = [...params].map(([name, label], at) => valueColumn(name, label, row => row.params[at]));
  if (model.isMany) model.params.unshift(valueColumn(free("run"), "run", row => row.run.value, {isRun: true}));
  model.metrics = [...metrics].map(([name, label], at) => metricColumn(name, label, at, params.has(name), model.points));
  return model;
}

// The ids of rows, by which the address names them.
const pointId = (model, run, name) => model.isMany ? `${run}/${name}` : name;
const jobId = (model, run, name) => pointId(model, run, `job/${name}`);

function addRun(model, {key, head, table}, names, metricNames, shared) {
  const run = {key, value: [head.title, head.title, null]};
  const places = names.map(name => table.params.findIndex(each => each[0] === name));
  const fixed = names.map(name => shared.has(name) ? [shared.get(name), shared.get(name), numberIn(shared.get(name))] : null);
  const order = metricNames.map(name => table.metrics.findIndex(each => each[0] === name));
  const ordered = figures => model.isMany ? order.map(at => figures[at]) : figures;
  const points = table.points.map(([name, rank, style, values, states, means]) => {
    const params = places.map((at, index) => at < 0 ? fixed[index] : table.params[at][2][values[at]]);
    const point = {kind: "point", id: pointId(model, key, name), name, run, rank, style, params, states, jobs: []};
    const rows = means.map(([dataset, figures, n, planned]) => ({
      kind: "mean", id: `${point.id}/${dataset}`, point, run, rank, params, jobs: [],
      dataset: table.datasets[dataset], figures: ordered(figures), n, planned,
    }));
    const {figures, n, planned} = rows.pop();
    model.means.push(...rows);
    model.points.push(point);
    return Object.assign(point, {point, figures, n, planned, means: rows});
  });
  for (const [name, at, state, stage, dataset, seed, figures, seconds, where, cause, attempts] of table.jobs) {
    const point = points[at], job = {
      kind: "job", id: jobId(model, key, name), name, point, run, rank: point.rank, params: point.params, state, seconds, attempts,
      stage: table.texts[stage], dataset: table.datasets[dataset], seed: table.seeds[seed], figures: ordered(figures),
      where: table.texts[where], cause: table.texts[cause],
    };
    model.jobs.push(job);
    point.jobs.push(job);
    point.means.find(mean => mean.dataset === job.dataset)?.jobs.push(job);
  }
  for (const what in model.omitted) model.omitted[what] += table.omitted[what];
}

function numberIn(text) {
  return text.trim() && !Number.isNaN(Number(text)) ? Number(text) : null;
}

// A column has `text` and `number`, by which it is filtered and sorted, and may have a `view` of its own.
// One that is `ofJobs` says nothing of a point, which fits a condition on it if one of its jobs does.

function valueColumn(name, label, value, more = {}) {
  return {
    name, label, text: row => value(row)?.[1] ?? "", number: row => value(row)?.[2] ?? null,
    shown: row => value(row)?.[0] ?? "", ...more,
  };
}

function textColumn(name, text, more = {}) {
  return {name, label: name, text: row => text(row) ?? "", number: () => null, ofJobs: true, ...more};
}

// Deviations get a usual one's room, also where there is none, so that means and seeds line up. The score is bold, and wider.
function metricColumn(name, label, at, isTaken, points) {
  const figure = row => row.figures[at] ?? [null, ""];
  const exact = row => Math.abs(figure(row)[0] ?? Infinity) < SORTED_INFINITY ? figure(row)[0] : null;
  const lengths = points.slice(0, 200).map(point => figure(point)[2]?.length).filter(Boolean).sort((a, b) => a - b);
  const room = lengths[lengths.length >> 1] ?? 0, aside = room ? {class: "aside", style: {"min-width": `${room}ch`}} : null;
  return {
    name: isTaken ? `metric.${name}` : name, label, isNumber: true, isScore: at === 0, extra: at === 0 ? 1.5 : 0.5,
    number: row => figure(row)[0], text: row => figure(row)[0] === null ? "" : figure(row)[1],
    shown: row => figure(row)[1] + (figure(row)[2] ?? "").padEnd(row.kind === "job" ? 0 : room), title: exact,
    view: row => [figure(row)[1], aside && h("small", {...aside}, figure(row)[2])],
    plain: row => figure(row)[1], precise: row => exact(row) === null ? figure(row)[1] : spellNumber(exact(row), 10),
  };
}

const OWN_COLUMNS = {
  rank: {name: "rank", label: "#", isNumber: true, number: row => row.rank, text: row => String(row.rank ?? "")},
  n: {name: "n", label: "n", isNumber: true, number: row => row.n ?? null, text: row => row.planned ? `${row.n}/${row.planned}` : ""},
  dataset: valueColumn("dataset", "dataset", row => row.dataset, {ofJobs: true}),
  seed: valueColumn("seed", "seed", row => row.seed, {ofJobs: true}),
  job: textColumn("job", row => row.name),
  stage: textColumn("stage", row => row.stage),
  state: textColumn("state", row => row.state, {view: row => stateDot(row.state), extra: 2}),
  where: textColumn("host", row => row.where),
  cause: textColumn("reason", row => row.cause, {most: 70}),
  seconds: {
    name: "seconds", label: "time", isNumber: true, ofJobs: true,
    number: row => row.seconds, text: row => row.seconds == null ? "" : spellSeconds(row.seconds),
  },
};

// As `lr=0.1, method=ours`, with only the parameters in which these points differ.
function labeller(model, points) {
  const differing = model.params.filter(column => points.some(point => column.text(point) !== column.text(points[0])));
  const columns = points.length > 1 ? differing : model.params;
  return point => columns.filter(column => column.text(point)).map(column =>
    column.isRun ? column.shown(point) : `${column.label}=${column.shown(point)}`).join(", ");
}
