// The live page's frame, and its list of runs.

const LISTED_RUNS = 200;

function pageView() {
  const keys = address.getAll("run"), view = keys.length ? "run" : address.get("view") === "machines" ? "machines" : "runs";
  const link = (name, label) => h("a", {href: linkAfresh({view: name !== "runs" && name}), "aria-current": view === name && "page"}, label);
  return [
    h("nav.bar", {"aria-label": "labq"}, h("div", h("a.brand", {href: "#"}, "labq"), link("runs", "Runs"), link("machines", "Machines"))),
    connectionError && h("p.trouble", {role: "alert"}, sentence(connectionError)),
    view === "run" ? runView(keys) : view === "machines" ? machinesView() : runsView(),
    questionView(),
  ];
}

function runsView() {
  const words = address.get("search") ?? "", everyones = address.has("all"), ticked = address.getAll("tick");
  const answer = source.get("runs", {words, everyones}, {slot: "runs", every: 1500}), {runs = [], others = 0, faults = []} = answer.data ?? {};
  const most = Number(address.get("most")) || LISTED_RUNS;
  document.title = "Runs";
  return h("main", {key: "runs"},
    h("header.top", h("div.title", h("h1", "Runs"))),
    h("div.toolbar", searchBox("Search the runs", "Search names, notes, tags, or lr=1e-3", "search"),
      (others > 0 || everyones) && button("Others' runs too", () => choose({all: !everyones}), {"aria-pressed": everyones}),
      button(ticked.length > 1 ? `Compare ${ticked.length}` : "Compare", () => location.hash = linkAfresh({run: ticked}),
        {class: "primary", disabled: ticked.length < 2, title: "Tick two runs or more"}),
      answer.data && h("span.quiet", {role: "status"}, counted(runs.length, "run"))),
    h("div", faults.map(remark)),
    h("div.card", waiting(answer, "your runs") ?? (runs.length
      ? h("ul.runs", {id: "runs"}, runs.slice(0, most).map(run => listedRun(run, ticked, everyones)))
      : words ? notice("No run fits this search")
        : notice("No runs yet", "Start one with `labq grid sweep.yaml`, and it appears here. `labq runs --scan FOLDER` finds older ones."))),
    runs.length > most && h("p", button("Show more", () => choose({most: most + LISTED_RUNS}))));
}

function listedRun(run, ticked, everyones) {
  const [metric, score, doubts] = run.best ?? [], href = linkAfresh({run: run.key});
  const date = run.created ? new Date(1000 * run.created).toLocaleString(undefined, {dateStyle: "medium", timeStyle: "short"}) : "";
  return h("li", {key: run.key, onclick: event => event.target.closest("a, label") || (location.hash = href)},
    h("label.tick", h("input", {type: "checkbox", "aria-label": `Compare ${run.title}`, checked: ticked.includes(run.key), onchange: () => choose({tick: toggled(ticked, run.key)})})),
    h("div.name", h("a", {href, title: run.dir}, run.title), h("small", [run.project, everyones && run.user, date].filter(Boolean).join(" · "))),
    h("div.about", {title: run.note}, run.tags.map(tag => h("span.tag", tag)), h("bdi", run.note)),
    h("div.standing", badge(run.verdict), run.eta && h("small", `ETA ${run.eta}`)),
    h("div.progress", meter(run.shares), countsView(run.shares, linkAfresh({run: run.key, tab: "failures"}))),
    h("div.best", h("b", score), h("small", metric, doubts && ` (${doubts})`)));
}
