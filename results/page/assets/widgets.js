// Small parts that several views use.

const count = number => number.toLocaleString("en-US");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const collator = new Intl.Collator(undefined, {numeric: true});

function spellNumber(number, digits = 5) {
  const size = Math.abs(number), rounded = Number(number.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e7) ? rounded.toExponential().replace("+", "") : String(rounded);
}

function spellSeconds(seconds) {
  if (seconds < 59.5) return `${seconds < 10 ? Number(seconds.toPrecision(2)) : Math.round(seconds)} s`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  const parts = minutes < 60 ? [[minutes, "min"], [whole % 60, "s"]] : [[Math.floor(minutes / 60), "h"], [minutes % 60, "min"]];
  return parts.filter(([number]) => number).map(part => part.join(" ")).join(" ");
}

const badge = (state, text = state) => h("span.badge", {class: state}, text);
const stateDot = state => h("span.state", {class: state}, state);
const remark = text => h("p.remark", sentence(text));
const button = (label, onclick, props = {}) => h("button", {type: "button", onclick, ...props}, label);

// One of labq's messages, in which a command stands between backticks.
const sentence = text => text.split(/`([^`]+)`/).map((part, at) => at % 2 ? h("code", part) : part);

function meter(shares) {
  const label = shares.map(([state, jobs]) => `${count(jobs)} ${state}`).join(", ");
  return h("div.meter", {role: "img", "aria-label": label, title: label},
    shares.map(([state, , share]) => h("i", {class: state, key: state, style: {width: `${share}%`}})));
}

const bar = share => h("div.meter", h("i.running", {style: {width: `${100 * share}%`}}));

// `counts` are [state, jobs] pairs. The count of failed jobs links to `failuresLink`.
const stateCounts = (counts, failuresLink) => counts.map(([state, jobs]) =>
  h(state === "failed" ? "a.state" : "span.state", {class: state, href: state === "failed" && failuresLink}, `${count(jobs)} ${state}`));
const countsView = (counts, failuresLink) => h("span.counts", stateCounts(counts, failuresLink));

function notice(title, text, ...more) {
  return h("div.notice", {role: "status"}, h("b", title), text && h("p", sentence(text), more));
}

// What stands in for an answer that is not there yet, or could not be had. Null once there is one.
function waiting(answer, what) {
  if (answer.error) return h("div.notice.broken", {role: "alert"}, h("b", `Cannot show ${what}`), h("p", sentence(answer.error)));
  return answer.data === undefined ? h("div.notice.loading", {role: "status"}, `Reading ${what}…`) : null;
}

// `options` are [value, label] pairs.
function segmented(label, options, value, onchange) {
  return h("div.segmented", {role: "group", "aria-label": label},
    options.map(([each, text]) => button(text, () => onchange(each), {"aria-pressed": each === value})));
}

function chips(label, names, chosen, onchange) {
  return h("div.chips", {role: "group", "aria-label": label}, names.map(name =>
    button(name, () => onchange(toggled(chosen, name)), {key: name, title: name, "aria-pressed": chosen.includes(name)})));
}

function select(label, options, value, onchange, props = {}) {
  return h("label.field", h("span", label), h("select", {value, onchange: event => onchange(event.target.value), ...props},
    options.map(([each, text]) => h("option", {value: each}, text))));
}

function searchBox(label, placeholder, name) {
  return h("input.search", {
    type: "search", "aria-label": label, placeholder, spellcheck: "false", autocapitalize: "off",
    value: address.get(name) ?? "", oninput: event => choose({[name]: event.target.value}),
  });
}

function pairs(items) {
  return h("dl.pairs", items.map(([name, text]) => [h("dt", name), h("dd", text)]));
}

let toast = null;

function announce(text, isError = false) {
  const own = toast = {text, isError};
  if (!isError) setTimeout(() => toast === own && (toast = null, redraw()), 3000 + 40 * text.length);
  redraw();
}

function toastView() {
  return h("div.toasts", {role: "status"}, toast && h("div.toast", {class: toast.isError && "broken"},
    h("p", toast.text), button("×", () => (toast = null, redraw()), {class: "plain", "aria-label": "Dismiss"})));
}

function copyButton(label, text, props = {}) {
  return button(label, async () => {
    try {
      await navigator.clipboard.writeText(text);
      announce("Copied.");
    } catch {
      announce("The browser does not let this page copy. Select the text, and copy it yourself.", true);
    }
  }, props);
}
