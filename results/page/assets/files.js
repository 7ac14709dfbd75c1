// What only the live page has of a job: its command, attempts, log, files and pictures.

const PICTURE = /\.(png|jpe?g|gif|webp|bmp)$/i;
const MAX_PICTURES = 12, PICTURE_BYTES = 8e6, TEXT_BYTES = 5e5, DOWNLOAD_BYTES = 1e9;

function liveJobView(job, run) {
  const number = name => address.has(name) ? Number(address.get(name)) : null, whose = {run: run.key, job: job.name};
  const asked = {...whose, attempt: number("attempt"), rank: number("rank")}, stamp = `${job.state} ${job.attempts}`;
  const pace = every => ({every: job.state === "running" ? every : Infinity, stamp});
  const answer = source.get("job", asked, {slot: `job ${job.id}`, ...pace(SLOW_MS)}), data = answer.data;
  const log = source.get("log", asked, pace(QUICK_MS)), files = source.get("files", whose, pace(SLOW_MS));
  if (!data || answer.error) return waiting(answer, "the job");
  const latest = data.attempts.at(-1)?.number, shown = asked.attempt ?? latest;
  return [
    h("div", data.notices.map(remark)),
    data.hint && h("div", h("h3", "Nearest to the missing metric"), h("pre", data.hint)),
    h("div.halves", h("div", h("h3", "Parameters"), data.params.length ? pairs(data.params) : h("p.quiet", "None.")),
      data.metrics.length > 0 && h("div", h("h3", "Metrics"), pairs(data.metrics))),
    data.command && h("div", h("h3", "Command", copyButton("Copy", data.command, {class: "plain"})), h("pre.wrapped", data.command)),
    h("h3", "Attempts", jobActionsView(job, run)),
    latest ? h("ol.attempts", data.attempts.map(each => h("li",
      button(`#${each.number}`, () => choose({attempt: each.number !== latest && each.number}), {"aria-pressed": each.number === shown, title: "Show its log"}),
      stateDot(each.state), h("span.quiet", [each.where, each.took, each.number !== latest && each.cause].filter(Boolean).join(" · ")))))
      : h("p.quiet", "It has not started."),
    latest && h("div", h("h3", "Log", log.data?.is_cut && h("small", "its last 1,000 lines"),
      data.ranks.length > 1 && select("Rank", data.ranks.map(rank => [String(rank), String(rank)]), String(data.rank), rank => choose({rank})),
      log.data && button("Download", () => download("file", {...whose, path: log.data.path}, `${job.name}.txt`), {class: "plain"})),
    waiting(log, "the log") ?? h("pre.log", {id: "log", tabindex: 0, mount: followLog, onscroll: noteLogScroll}, log.data.text || "Nothing has been printed.")),
    latest && h("div", {id: "files"}, h("h3", "Files"), waiting(files, "the files") ?? filesView(files.data, whose, data.folder)),
  ];
}

// The log stays at its end, until the reader scrolls away from there.
const followLog = node => node.isHeld || (node.scrollTop = node.scrollHeight);
const noteLogScroll = ({target}) => void (target.isHeld = target.scrollHeight - target.scrollTop - target.clientHeight > 20);

function filesView({files, remarks}, whose, folder) {
  const isPicture = ([path, size]) => PICTURE.test(path) && size <= PICTURE_BYTES, opened = address.get("file");
  const picture = ([path, , , time]) => {
    const answer = source.get("file", {...whose, path}, {stamp: time, read: readPicture});
    return h("figure", {key: path}, answer.data ? h("img", {src: answer.data, alt: path}) : waiting(answer, path), h("figcaption", path));
  };
  const text = ([path, size, , time]) => {
    if (size > TEXT_BYTES) return h("p.quiet", "It is too large to show here.");
    const answer = source.get("file", {...whose, path}, {stamp: time, read: reply => reply.text()});
    return waiting(answer, path) ?? (answer.data.includes("\0") ? h("p.quiet", "It is not text.") : h("pre.log", {tabindex: 0}, answer.data));
  };
  return [
    h("div", remarks.map(remark)),
    h("div.pictures", files.filter(isPicture).slice(0, MAX_PICTURES).map(picture)),
    h("ul.files", files.map(file => {
      const [path, size, spelt] = file, isOpen = path === opened;
      return h("li", {key: path}, h("div", button(path, () => choose({file: !isOpen && path}), {class: "plain", "aria-expanded": isOpen}), h("small", spelt),
        button("Download", () => download("file", {...whose, path}, path.split("/").pop()),
          {class: "plain", disabled: size > DOWNLOAD_BYTES, title: size > DOWNLOAD_BYTES && "Too large for a browser. Copy it from the folder below"})),
      isOpen && (isPicture(file) ? picture(file) : text(file)));
    })),
    h("p.caption", folder),
  ];
}
