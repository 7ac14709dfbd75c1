// Cancel, pause, resume and rerun. The server says what to ask first, and then runs the terminal's own command.

let question = null, isActing = false;

async function act(label, asked) {
  isActing = true;
  redraw();
  try {
    const reply = await (await post("act", asked)).json();
    question = reply.ask ? {...reply, label, asked} : null;
    if (!reply.ask) announce(reply.said || "Done.");
  } catch (error) {
    question = null;
    announce(error.message, true);
  }
  isActing = false;
  for (const answer of answers.values()) if (answer.name === "head" || answer.name === "table") answer.dueAt = 0;
  redraw();
}

const actionButton = (label, asked, props = {}) => button(label, () => act(label, asked), {key: label, disabled: isActing, ...props});

function actionsView({key: run, head}) {
  const has = state => head.shares.some(([each]) => each === state), isPaused = head.verdict === "paused";
  return h("div.actions",
    head.verdict === "running" && actionButton("Pause", {run, verb: "pause"}, {title: "Start no more jobs. Running ones finish"}),
    isGoing(head) && has("running") && actionButton("Pause now", {run, verb: "stop"}, {title: "Also stop the running jobs"}),
    (isPaused || (!isGoing(head) && head.verdict !== "succeeded")) && actionButton("Resume", {run, verb: "resume"}, {class: "primary"}),
    isGoing(head) && actionButton("Cancel run", {run, verb: "cancel"}, {class: "danger"}),
    !isGoing(head) && head.can_rerun && actionButton("Rerun all", {run, verb: "rerun"}));
}

function jobActionsView(job, {key: run, head}) {
  const isOver = each => !["waiting", "queued", "running"].includes(each.state), all = job.point.jobs;
  return h("div.actions",
    !isOver(job) && isGoing(head) && actionButton("Cancel job", {run, verb: "cancel", jobs: [job.name]}, {class: "danger"}),
    isOver(job) && head.can_rerun && actionButton("Rerun job", {run, verb: "rerun", jobs: [job.name]}),
    all.length > 1 && all.every(isOver) && head.can_rerun && actionButton("Rerun point", {run, verb: "rerun", jobs: all.map(each => each.name)}));
}

function questionView() {
  if (!question) return null;
  const {label, asked, ask, command, can_resnapshot} = question, dismiss = () => (question = null, redraw());
  return h("dialog", {key: "question", "aria-label": label, mount: node => node.open || node.showModal(), onclose: dismiss},
    h("h2", `${label}?`), ask.map(text => h("p", sentence(text))),
    can_resnapshot && h("label.check", h("input", {type: "checkbox", checked: asked.resnapshot, onchange: event => (asked.resnapshot = event.target.checked, redraw())}),
      "Use my code as it is now, and not as it was frozen"),
    h("pre.wrapped", command, asked.resnapshot && " --resnapshot"),
    h("div.actions", button("Go back", dismiss, {autofocus: ""}),
      button(isActing ? "Working…" : label, () => act(label, {...asked, confirmed: true}), {class: `primary ${asked.verb === "resume" ? "" : "danger"}`, disabled: isActing})));
}
