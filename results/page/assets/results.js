// A run's table of points, which open into their seeds.

const MAX_PICKS = 1000;
const NO_PICK = "/";  // in the address, for an empty choice. With no choice at all, the best points are drawn

function resultsView(model, picks, colours) {
  const hasMeans = model.means.length > 0, hasSeeds = model.jobs.length > model.points.length;
  const levels = [["points", "Points"], ...(hasMeans ? [["means", "By dataset"]] : []), ["jobs", "Jobs"]];
  const level = levels.find(([name]) => name === address.get("rows"))?.[0] ?? (model.compares ? "points" : "jobs");
  const text = address.get("filter") ?? "", order = address.getAll("sort"), opened = address.getAll("open"), isTall = address.has("tall");
  const all = model[level], columns = columnsOf(model, level);
  const filter = memo("filter", [model, text], () => filterOf(text, model));
  const inOrder = memo("order", [all, order.join("\n")], () => sorted(all, columns, order));
  const fitting = memo("fitting", [inOrder, filter], () => filter.error || !text ? inOrder : inOrder.filter(filter.row));
  const rows = memo("rows", [fitting, opened.join("\n")], () => withOpened(fitting, new Set(opened), filter.job ?? (() => true)));
  if (revealed) scrolls.set(level, ROW_PX * Math.max(0, rows.findIndex(row => row.id === revealed)));
  revealed = null;
  const isOpen = row => opened.includes(row.id), noun = {points: "point", means: "row", jobs: "job"}[level];
  const open = row => row.kind === "job" ? showJob(row) : choose({open: toggled(opened, row.id)});
  const lead = leadColumn(level, fitting, picks, colours, isOpen, open);
  const example = model.params.find(column => !column.isRun), score = model.metrics[0], sample = model.points[model.points.length >> 1];
  const hint = [example && `${example.name}=${example.text(sample)}`, score?.text(sample) && `${score.name}>${score.text(sample)}`, "failed"];
  return h("section", {id: "results", key: "results"},
    h("div.toolbar",
      searchBox("Filter the rows", `Filter, as in ${hint.filter(each => each && each.length < 30).join("  ")}`, "filter"),
      segmented("Rows", levels, level, rows => choose({rows})),
      (isTall || rows.length > SHORT_ROWS) && button("Tall table", () => choose({tall: !isTall}), {class: "wide-only", "aria-pressed": isTall}),
      h("span.quiet", {id: "row-count", role: "status"},
        fitting.length < all.length && `${count(fitting.length)} of `, counted(all.length, noun))),
    filter.error && h("p.remark", {role: "alert"}, filter.error),
    h("div.card", grid({
      id: level, label: "Results", columns: [lead, ...columns], rows, sort: "sort", open, isTall, measured: all,
      classOf: row => [row.kind !== all[0].kind && "inner", row.id === address.get("job") && "current"].filter(Boolean).join(" "),
    }), !rows.length && notice(all.length ? "No row fits this filter" : "There are no jobs yet")),
    h("p.caption",
      level !== "jobs" && hasSeeds && `Mean ± sample deviation over seeds${model.isAveraged && level === "points" ? ", averaged over datasets" : ""}; n counts those that succeeded. `,
      memo("mixed", [model], () => model.points.some(row => row.figures.some(each => each?.[2]?.endsWith("\u2021")))) && "\u2021 marks mixed code. ",
      model.omitted.jobs > 0 && `${counted(model.omitted.points, "more point")} and ${counted(model.omitted.jobs, "more job")} are in summary.csv and results.csv. `,
      h("span.wide-only", "Tick rows to draw them. Shift-click headings to sort by several.")));
}

function withOpened(rows, opened, fits) {
  if (!opened.size) return rows;
  const inner = row => row.means?.length ? row.means.filter(mean => mean.jobs.some(fits)) : row.jobs.filter(fits);
  const unfolded = row => opened.has(row.id) && row.jobs ? [row, ...inner(row).flatMap(unfolded)] : [row];
  return rows.flatMap(unfolded);
}

// The columns that tell jobs of one point apart.
function jobAxes(model) {
  return memo("axes", [model], () => [model.own.stage, model.own.dataset, model.own.seed].filter(column =>
    model.jobs.some(job => column.text(job) !== (column === model.own.seed ? "" : column.text(model.jobs[0])))));
}

function columnsOf(model, level) {
  const axes = jobAxes(model);
  if (level === "jobs") {
    const names = model.params.length + axes.length ? [...model.params, ...axes] : [model.own.job];
    const metrics = model.metrics.map(column => ({...column, view: column.plain}));
    return [...names, ...metrics, model.own.state, model.own.seconds, model.own.where, {...model.own.cause, most: 30, isRest: true}];
  }
  // A row inside another shows only what is its own: in the first column of parameters, what sets it apart.
  const isInner = row => row.kind === "job" || (row.kind === "mean" && level === "points");
  const outerOnly = column => ({...column, view: row => isInner(row) ? "" : (column.shown ?? column.text)(row)});
  const names = [...model.params, ...(level === "means" ? [model.own.dataset] : [])];
  const [first = {label: "", text: () => "all jobs", number: () => null}, ...rest] = names;
  const innerName = row => row.kind === "mean" ? row.dataset?.[0] : axes
    .filter(column => column !== model.own.dataset && column.text(row))
    .map(column => (column === model.own.seed ? "seed " : "") + column.text(row)).join(", ") || "its job";
  const shown = first.shown ?? first.text, room = axes.includes(model.own.stage) ? 18 : model.means.length ? 9 : 7;
  const naming = {
    ...first, shown: row => shown(row).padEnd(room), title: row => row.kind === "job" ? row.name : first.text(row),
    view: row => !isInner(row) ? shown(row) : row.kind === "job" ? h("a", {href: jobLink(row)}, innerName(row)) : innerName(row),
  };
  return [...(model.isRanked ? [outerOnly(model.own.rank)] : []), naming, ...rest.map(outerOnly), ...model.metrics, model.own.n, {
    label: "jobs", width: 23, isRest: true, view: statesView, title: row => row.cause,
  }];
}

function statesView(row) {
  if (row.kind === "job") return [stateDot(row.state), h("small", " ", row.cause || row.where)];
  const states = row.states ?? row.jobs.reduce((sums, {state}) => ({...sums, [state]: (sums[state] ?? 0) + 1}), {});
  return stateCounts(Object.entries(states).filter(([state]) => state !== "succeeded"), linkTo({tab: "failures", of: row.point.id}));
}

function leadColumn(level, fitting, picks, colours, isOpen, open) {
  const idOf = row => row.kind === "job" ? row.id : row.point.id, picked = new Set(picks);
  const pick = ids => choose({pick: ids.length ? ids : NO_PICK});
  const ids = memo("ids", [fitting], () => [...new Set(fitting.slice(0, MAX_PICKS).map(idOf))]);
  const areAll = ids.length > 0 && ids.length === picked.size && ids.every(id => picked.has(id));
  const all = h("input", {type: "checkbox", "aria-label": "Draw all the rows that fit the filter", checked: areAll, onchange: () => pick(areAll ? [] : ids)});
  return {
    label: all, class: "lead", width: 4.8,
    view: row => [
      h("input", {
        type: "checkbox", "aria-label": "Draw its curves", checked: picked.has(idOf(row)), onchange: () => pick(toggled(picks, idOf(row))),
        indeterminate: !picked.has(idOf(row)) && picked.has(row.point.id), disabled: row.kind === "mean" && level === "points",
        style: {"accent-color": (colours.get(idOf(row)) ?? colours.get(row.point.id))?.css},
      }),
      row.kind === "job"
        ? level === "jobs" && jobOpener(row)
        : button("›", () => open(row), {class: "opener", "aria-label": "Show its seeds", "aria-expanded": isOpen(row)}),
    ],
  };
}

let revealed = null;  // the point that the table is to scroll to

function showPoint(id) {
  revealed = id;
  location.hash = linkTo({tab: null, rows: null, filter: null, open: id, pick: id});
}
