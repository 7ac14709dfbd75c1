// A run's failed jobs: as a table, and by reason with the end of a log.

function failuresView(model, runs) {
  const only = model.byId.get(address.get("of")), text = address.get("why") ?? "", order = address.getAll("failsort");
  const columns = [...model.params, ...jobAxes(model), {...model.own.cause, isRest: true, class: "bad"}];
  const failed = memo("failed", [model], () => model.jobs.filter(job => job.state === "failed"));
  const filter = filterOf(text, model), total = runs.reduce((sum, run) => sum + failedIn(run.head), 0);
  const rows = memo("failures", [failed, only, text, order.join("\n")], () =>
    sorted(failed.filter(job => (!only || job.point === only) && (filter.error || filter.row(job))), columns, order));
  if (!total) return h("section", {id: "failures", key: "failures"}, h("div.card", notice("No job has failed")));
  const lead = {label: "", class: "lead", width: 1.5, view: jobOpener};
  return h("section", {id: "failures", key: "failures"},
    h("div.toolbar", searchBox("Filter the failures", "Filter by parameter, seed or reason", "why"),
      only && button("Only one point  ×", () => choose({of: null}), {"aria-pressed": true, title: "Show all failures"}),
      h("span.quiet", {role: "status"}, rows.length < total && `${count(rows.length)} of `, counted(total, "failed job"))),
    filter.error && remark(filter.error),
    h("div.card", grid({id: "failed", label: "Failed jobs", columns: [lead, ...columns], rows, sort: "failsort", open: showJob, isTall: true, measured: failed})),
    failed.length < total && h("p.caption", "The others are in results.csv."),
    h("h2", "By reason"), runs.map(run => faultsView(run, model)));
}

const failedIn = head => head.shares.find(([state]) => state === "failed")?.[1] ?? 0;

function faultsView(run, model) {
  const answer = source.get("faults", {run: run.key}, {stamp: run.table}), [faults, omitted] = answer.data ?? [[], 0];
  const named = name => model.byId.get(jobId(model, run.key, name));
  return h("div", waiting(answer, "the logs of failed jobs"), faults.map(([cause, jobs, names, hint, log, tail], at) =>
    h("details.card", {key: cause, open: at < 3 && ""},
      h("summary", h("b.bad", counted(jobs, "job")), h("bdi", cause)),
      h("p.quiet", names.map((name, index) => [index > 0 && ", ", named(name) ? h("a", {href: jobLink(named(name))}, name) : name]),
        jobs > names.length && ` and ${count(jobs - names.length)} more`),
      hint && [h("p", "Nearest to it:"), h("pre", hint)],
      tail ? [h("p", `The end of ${log}:`), h("pre", tail)] : h("p", `Nothing was written to ${log}.`))),
    omitted > 0 && h("p.caption", `${count(omitted)} more failed for other reasons, which the table has.`));
}
