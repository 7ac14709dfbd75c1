// A table of any length. Only the rows in sight are on the page, and all are equally high.

const NARROW = matchMedia("(max-width: 860px)");  // as in style.css
const ROW_PX = 30, SHORT_ROWS = 8, SPARE_ROWS = 8, PRINTED_ROWS = 1000, MEASURED_ROWS = 400;
const scrolls = new Map();
let isPrinting = false;

// `sort` names the part of the address that holds the order. `open` is what a click on a row, or Enter, does.
function grid({id, label, columns, rows, sort, open, classOf, isTall, measured = rows}) {
  const order = address.getAll(sort), scroll = Math.min(scrolls.get(id) ?? 0, Math.max(0, rows.length * ROW_PX - 200));
  const first = isPrinting ? 0 : Math.max(0, Math.floor(scroll / ROW_PX) - SPARE_ROWS);
  const last = Math.min(rows.length, first + (isPrinting ? PRINTED_ROWS : Math.ceil(innerHeight / ROW_PX) + 2 * SPARE_ROWS));
  const widths = memo(`widths ${id}`, [measured, columns.length, NARROW.matches], () => columns.map(column => widthOf(column, measured)));
  const kinds = columns.map(column => [column.isNumber && "number", column.isScore && "score", column.class].filter(Boolean).join(" "));
  const gap = (key, n) => h("tr.gap", {key, "aria-hidden": true, style: {height: `${n * ROW_PX}px`}});
  const rowView = (row, at) => h("tr", {
    key: row.id, class: classOf?.(row), "aria-rowindex": first + at + 2, tabindex: -1,
    onclick: event => event.target.closest("a, button, input, label") || !getSelection().isCollapsed || open(row),
    onkeydown: event => event.key === "Enter" && event.target === event.currentTarget && open(row),
  }, columns.map((column, index) => h("td", {class: kinds[index], title: (column.title ?? column.text)?.(row) || null},
    (column.view ?? column.shown ?? column.text)(row))));
  return h("div.grid", {
    id, key: id, class: isTall && "tall", tabindex: 0, role: "region", "aria-label": label, onkeydown: moveInGrid,
    onscroll: event => (scrolls.set(id, event.target.scrollTop), redraw()),
    mount: node => node.isPlaced ||= (node.scrollTop = scroll, true),
  }, h("table", {"aria-rowcount": rows.length + 1, style: {"min-width": `${widths.reduce((a, b) => a + b)}ch`}},
    h("thead", h("tr", columns.map((column, index) => heading(column, kinds[index], widths[index], order, sort)))),
    h("tbody", gap("/above", first), rows.slice(first, last).map(rowView), gap("/below", rows.length - last))));
}

function heading(column, kind, width, order, sort) {
  const at = order.findIndex(each => each.slice(1) === column.name), isUp = order[at]?.[0] === "+";
  const props = {scope: "col", class: kind, style: {width: column.isRest ? "auto" : `${width}ch`}};
  if (!column.name) return h("th", props, column.label);
  return h("th", {...props, "aria-sort": at < 0 ? null : isUp ? "ascending" : "descending"}, h("button", {
    title: `Sort by ${column.name}. With Shift, also by it`, onclick: event => choose({[sort]: reordered(order, column.name, event.shiftKey)}),
  }, column.label, at >= 0 && h("small", isUp ? " ↑" : " ↓", order.length > 1 && at + 1)));
}

// In characters, from an even sample of the rows.
function widthOf(column, rows) {
  const padding = NARROW.matches ? 1.6 : 3;
  if (column.width) return column.width + padding;
  let most = column.label.length + 2;
  const step = Math.ceil(rows.length / MEASURED_ROWS), text = column.shown ?? column.text;
  for (let at = 0; at < rows.length; at += step) most = Math.max(most, text(rows[at]).length + (column.extra ?? 0));
  return Math.min(column.most ?? 60, most) + padding;
}

// Arrows move from row to row, and Space ticks one.
function moveInGrid(event) {
  const row = event.target.closest("tbody tr"), rows = [...event.currentTarget.querySelectorAll("tbody tr:not(.gap)")];
  const step = {ArrowDown: 1, ArrowUp: -1}[event.key];
  if (step) {
    const top = event.currentTarget.getBoundingClientRect().top + ROW_PX;
    (row ? rows[rows.indexOf(row) + step] : rows.find(each => each.getBoundingClientRect().top >= top))?.focus();
  } else if (event.key === " " && event.target === row) row.querySelector("input")?.click();
  else return;
  event.preventDefault();
}
