// The address, after its #, holds the whole view: so it outlasts a reload, and Back works.

let address = new URLSearchParams(location.hash.slice(1));

// A list is a repeated name, and an empty value removes one.
function changed(changes, base = address) {
  const next = new URLSearchParams(base);
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value].flat()) if (each != null && each !== "" && each !== false) next.append(name, each);
  }
  return next;
}

const linkTo = changes => `#${changed(changes)}`;
const linkAfresh = changes => `#${changed(changes, "")}`;
const toggled = (list, item) => list.includes(item) ? list.filter(each => each !== item) : [...list, item];

// A choice within a view, which makes no step in the browser's history.
function choose(changes) {
  address = changed(changes);
  redraw();
  try {
    history.replaceState(null, "", `#${address}`);
  } catch {
    // Safari refuses more than a few in a second. The next choice writes this one too.
  }
}

addEventListener("hashchange", () => {
  address = new URLSearchParams(location.hash.slice(1));
  redraw();
});
