// Each card with its holder, memory and use; and what waits, and why.

const GIB = 2 ** 30;

function machinesView() {
  const answer = source.get("machines", {}, {every: 1500}), data = answer.data;
  document.title = "Machines";
  const body = () => {
    const queued = data.runs.filter(run => run.waiting), cards = data.workers.flatMap(worker => worker.cards);
    return [
      h("p.quiet", counted(data.workers.length, "worker"), cards.length > 0 && `, with ${cards.filter(isFree).length} of ${counted(cards.length, "card")} free`, "."),
      h("div", data.absent.map(remark)),
      h("div", data.workers.map(worker => workerView(worker, data.runs))),
      !data.workers.length && h("div.card", notice("No worker is running", data.idle)),
      h("h2", "Waiting"),
      h("div.card", {id: "waiting"}, queued.length ? h("ul.waits", queued.map(run => h("li", {key: run.key},
        h("div", h("a", {href: linkAfresh({run: run.key})}, run.title), h("small", ` ${run.owner}`)),
        h("span.counts", h("span.state.queued", `${count(run.waiting)} waiting`), h("span.state.running", `${count(run.running)} running`)),
        h("span", run.why[0].toUpperCase() + run.why.slice(1), ".")))) : notice("No job waits")),
    ];
  };
  return h("main", {key: "machines"}, h("header.top", h("div.title", h("h1", "Machines"))), waiting(answer, "the machines") ?? body());
}

const isFree = card => !card.jobs.length && !card.unusable && !card.withheld;

function workerView(worker, runs) {
  const holder = ({owner, run, job}) => {
    const [own, twin] = runs.filter(each => each.title === run && each.owner === owner);
    return h("p.holder", h("b", owner), ` · ${run}`, own && !twin ? h("a", {href: linkAfresh({run: own.key, job: `job/${job}`})}, job) : h("span", job));
  };
  const gauge = (label, share, text) => h("div.gauge", h("small", label), bar(share), h("small.number", text));
  const reasons = [worker.set_aside, ...Object.entries(worker.left_out).filter(([, why]) => why !== worker.set_aside).map(([run, why]) => `Left out of ${run}: ${why}`)];
  return h("section.worker", {key: worker.id},
    h("div.toolbar", h("h2", worker.ssh_name ?? worker.name), badge(worker.state === "busy" ? "running" : "queued", worker.state),
      h("span.quiet", `${worker.cards.length ? counted(worker.cards.length, "GPU") : counted(worker.slots, "CPU slot")}, queue ${worker.queues.join(", ")}`)),
    h("div", reasons.filter(Boolean).map(remark)),
    h("div.cards", worker.cards.map(card => h("div.card.padded.gpu", {key: card.uuid},
      h("h3", h("b", `GPU ${card.index}`), h("span", card.name.replace(/^(NVIDIA |GeForce )+/, "")),
        card.jobs.length ? badge("running", "in use") : isFree(card) ? badge("succeeded", "free") : badge("paused", card.is_busy || card.withheld ? "taken" : "unusable")),
      gauge("memory", (card.used ?? 0) / card.memory, `${card.used === null ? "?" : (card.used / GIB).toFixed(1)} / ${Math.round(card.memory / GIB)} GiB`),
      gauge("use", (card.utilisation ?? 0) / 100, card.utilisation === null ? "?" : `${card.utilisation}%`),
      card.jobs.map(holder), (card.unusable || card.withheld) && h("p.holder.quiet", `GPU ${card.index} ${card.unusable || card.withheld}`))),
    (worker.cpu_jobs.length > 0 || !worker.cards.length) && h("div.card.padded.gpu", h("h3", h("b", "CPU")),
      worker.cpu_jobs.map(holder), !worker.cpu_jobs.length && h("p.holder.quiet", "No job runs here."))),
    worker.turns && h("div.sheet", {tabindex: 0}, h("table", h("thead", h("tr", worker.turns[0].map(name => h("th", name)))),
      h("tbody", worker.turns.slice(1).map(row => h("tr", row.map(text => h("td", text))))))));
}
