// Views are functions that give a tree of `h`. `patch` changes the page to match, so scroll, focus and selection stay.
// Text reaches the page only as text nodes and attribute values.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked", "indeterminate"]);
const mounts = [];

// h("td.number", {title}, "text", child, [children]). `mount` is called with the element after each patch.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const props = children[0]?.constructor === Object && !children[0].isView ? children.shift() : {};
  if (classes.length || props.class) props.class = [...classes, props.class || ""].join(" ").trim();
  return {isView: true, tag, props, children: children.flat(3)};
}

function patch(parent, views) {
  const old = new Map([...parent.childNodes].map(node => [node.viewKey, node])), nodes = [];
  views.forEach((view, index) => {
    if (view == null || view === false || view === "") return;
    const key = `${view.props?.key ?? index} ${view.tag}`, node = old.get(key) ?? create(parent, view);
    old.delete(key);
    node.viewKey = key;
    if (view.isView) update(node, view);
    else if (node.data !== String(view)) node.data = view;
    nodes.push(node);
  });
  for (const node of old.values()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(parent, view) {
  if (!view.isView) return document.createTextNode("");
  const isDrawing = view.tag === "svg" || parent.namespaceURI === SVG;
  return isDrawing ? document.createElementNS(SVG, view.tag) : document.createElement(view.tag);
}

function update(node, {props, children}) {
  const before = node.viewProps ?? {};
  node.viewProps = props;
  if (!props.isOpaque) patch(node, children);
  for (const name in {...before, ...props}) {
    const value = props[name];
    if (name === "key" || name === "isOpaque") continue;
    else if (name === "mount") value && mounts.push(() => value(node));
    else if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "style") for (const each in {...before.style, ...value}) node.style.setProperty(each, value?.[each] ?? "");
    else if (PROPERTIES.has(name) && name !== "value") node[name] = Boolean(value);
    else if (value === before[name] && node.tagName !== "SELECT") continue;
    else if (name === "value") node.value === value || (node.value = value ?? "");
    else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
}

let isDue = false;

function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    render();
  });
}

// The last result of `make` under a name, for as long as each of `inputs` is the same.
const memos = new Map();

function memo(name, inputs, make) {
  const last = memos.get(name);
  if (last?.inputs.length === inputs.length && inputs.every((each, at) => each === last.inputs[at])) return last.value;
  const value = make();
  memos.set(name, {inputs, value});
  return value;
}
