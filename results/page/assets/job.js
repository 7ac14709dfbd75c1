// The panel of one job. A report knows what the table does; `labq ui` adds its command, attempts, log and files.

let focusedBefore = null;  // the element that gets the focus back when the panel closes

const jobLink = job => linkTo({job: job?.id, attempt: null, rank: null, file: null});
const showJob = job => location.hash = jobLink(job);
const jobOpener = job => h("a.opener", {href: jobLink(job), "aria-label": `Open ${job.name}`}, "›");

function closeJob() {
  showJob(null);
  focusedBefore?.focus();
}

function jobView(model, runs) {
  const job = model.byId.get(address.get("job"));
  if (job?.kind !== "job") return null;
  const run = runs.find(each => each.key === job.run.key), siblings = job.point.jobs, at = siblings.indexOf(job);
  const focus = node => node.isShown ||= (focusedBefore = document.activeElement, node.focus(), true);
  const step = (label, text, other) => button(text, () => showJob(other), {class: "plain", "aria-label": label, title: label, disabled: !other});
  return h("aside.drawer", {id: "job", key: "job", role: "dialog", "aria-label": `Job ${job.name}`, tabindex: -1, mount: focus},
    h("header", h("h2", h("bdi", job.name)), badge(job.state),
      siblings.length > 1 && [step("The point's job before", "↑", siblings[at - 1]), step("The point's next job", "↓", siblings[at + 1])],
      button("×", closeJob, {class: "plain", "aria-label": "Close"})),
    h("div.body", {key: job.id}, job.cause && h("p.remark.broken", job.cause), source.isLive ? liveJobView(job, run) : storedJobView(job, model, run)));
}

function storedJobView(job, model, run) {
  const of = (columns, text) => columns.filter(column => text(column)).map(column => [column.name, text(column)]);
  return [
    h("h3", "Parameters"), pairs([...of([...model.params, model.own.dataset, model.own.seed], column => column.text(job)), ...run.head.shared]),
    h("h3", "Result"), pairs([
      ...of(model.metrics, column => column.precise(job)),
      ...of([model.own.stage, model.own.where, model.own.seconds], column => column.text(job)), ["attempts", job.attempts],
    ]),
    h("p.caption", `Its log and files are in jobs/${job.name} of the run directory. `, h("code", "labq ui"), " shows them."),
  ];
}
