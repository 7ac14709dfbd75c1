// Drawing the page, and the keys and events that concern all of it.

function render() {
  let views;
  source.beginRound();
  try {
    views = pageView();
  } catch (error) {
    console.error(error);
    views = [h("main", notice("The page has a fault", `${error}. `, h("a", {href: "#"}, "Start again")))];
  }
  patch(document.getElementById("app"), [...views, toastView()]);
  for (const mount of mounts.splice(0)) mount();
  dropPlots();
}

function recolour() {
  for (const plot of plots) plot.u.redraw(false, true);
}

addEventListener("resize", redraw);
addEventListener("beforeprint", () => (isPrinting = true, render(), recolour()));
addEventListener("afterprint", () => (isPrinting = false, render(), recolour()));
darkness.addEventListener("change", recolour);
addEventListener("keydown", event => {
  if (event.target.closest?.("dialog")) return;
  if (event.key === "Escape" && address.has("job")) closeJob();
  if (event.key === "/" && !event.target.closest?.("input:not([type=checkbox]), select")) {
    document.querySelector(".search")?.focus();
    event.preventDefault();
  }
});
render();
