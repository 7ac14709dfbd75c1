// The page of one run, or of several side by side: its top, its tabs, and what each holds.

const QUICK_MS = 600, SLOW_MS = 3000;
const isGoing = head => head.verdict === "running" || head.verdict === "paused";

function runView(keys) {
  const answers = keys.map(key => {
    const head = source.get("head", {run: key}, {every: data => data && isGoing(data) ? QUICK_MS : SLOW_MS});
    const table = source.get("table", {run: key}, {every: head.data && isGoing(head.data) ? QUICK_MS : SLOW_MS});
    return {key, head, table};
  });
  const unready = answers.map(each => waiting(each.head, "the run")).find(Boolean);
  if (unready) return h("main", unready);
  const runs = answers.map(({key, head, table}) => ({key, head: head.data, table: table.data})), [run] = runs, isOne = runs.length === 1;
  const model = runs.every(each => each.table) && memo("model", runs.map(each => each.table), () =>
    Object.assign(modelOf(runs), {compares: runs.some(each => each.head.compares)}));
  const failed = runs.reduce((sum, each) => sum + failedIn(each.head), 0), compares = runs.every(each => each.head.compares);
  const tabled = view => () => model ? view() : answers.map(each => waiting(each.table, "the jobs")).find(Boolean) ?? notice("The table could not be made");
  const tabs = [
    ["results", "Results", tabled(() => {
      const curves = compares ? curvesOf(model, runs) : {picks: [], colours: new Map()};
      return [isOne && !compares && withAnalysis(run, "frames", framesView), resultsView(model, curves.picks, curves.colours), curves.view];
    })],
    isOne && compares && ["parameters", "Parameters", () => withAnalysis(run, "parameters", parametersView)],
    isOne && ["timeline", "Timeline", () => withAnalysis(run, "timeline", timelineView)],
    ["failures", ["Failures", failed > 0 && h("span.pill", count(failed))], tabled(() => failuresView(model, runs))],
    source.isLive && compares && ["paper", "Paper", () => paperView(runs)],
    isOne && ["setup", "Set-up", () => h("section", {id: "setup", key: "setup"}, h("div.card.padded", pairs([...run.head.shared, ...run.head.facts])))],
  ].filter(Boolean);
  const tab = tabs.find(([name]) => name === address.get("tab")) ?? tabs[0];
  document.title = isOne ? `${run.head.title} (${run.head.verdict})` : `${runs.length} runs`;
  return h("main", {key: keys.join()}, isOne ? topView(run) : comparedView(runs),
    h("nav.tabs", {"aria-label": "Parts of the run"}, tabs.map(([name, label]) =>
      h("a", {href: linkTo({tab: name, of: null}), "aria-current": name === tab[0] && "page"}, label))),
    h("div", (isPrinting ? tabs.filter(([name]) => name !== "paper") : [tab]).map(([, , view]) => view())),
    model && jobView(model, runs));
}

function topView(run) {
  const head = run.head;
  return h("header.top",
    h("div.title", h("h1", h("bdi", head.title)), badge(head.verdict, head.state), source.isLive && actionsView(run)),
    h("p.quiet", head.note && h("span.note", h("bdi", head.note), " · "), h("bdi", head.origin), head.written && `. As of ${head.written}`, "."),
    h("div.tiles.card",
      head.tiles.map(([label, figure, aside, note]) => h("div.tile", h("h3", label), h("p", h("b", figure), aside && ` ${aside}`), h("small", note))),
      h("div.tile.progress", {id: "counts"}, h("h3", "Jobs", head.eta && h("span", `ETA ${head.eta}`)), meter(head.shares),
        countsView(head.shares, linkTo({tab: "failures", of: null, why: null})))),
    h("div", head.remarks.map(remark),
      head.missing.length > 0 && remark(`Left out after an error, which ${source.isLive ? "the terminal of labq ui" : "the consumer's log"} has: ${head.missing.join(", ")}.`)));
}

function comparedView(runs) {
  return h("header.top", h("div.title", h("h1", `${runs.length} runs compared`)),
    h("div.tiles.card", runs.map(({key, head}) => {
      const [label, figure, aside, note] = head.tiles[0] ?? [];
      return h("div.tile", h("h3", h("a", {href: linkAfresh({run: key})}, head.title), badge(head.verdict)),
        h("p", h("b", figure), aside && ` ${aside}`), h("small", [label, note].filter(Boolean).join(": ")));
    })),
    h("div", runs.map(({head}) => head.remarks.map(text => remark(`${head.title}: ${text}`)))));
}
