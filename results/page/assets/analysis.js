// Parameters, a search's progress, the timeline and sample frames. Python has worked out every coordinate already.

function withAnalysis(run, what, view) {
  const answer = source.get("analysis", {run: run.key}, {every: isGoing(run.head) ? SLOW_MS : Infinity, stamp: run.head.verdict});
  return h("section", {id: what, key: what}, waiting(answer, `the ${what}`) ?? view(answer.data));
}

function smallChart({title, x_title, x, y, dots, lines}, [width, height, left, right, bottom]) {
  return h("figure.card", h("figcaption", h("b", {title}, title, y.is_log && h("small", " log scale"))),
    h("svg", {viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title},
      y.ticks.map(([at, label]) => [h("path.rule", {d: `M${left} ${at}H${right}`}), h("text.left", {x: left - 6, y: at}, label)]),
      h("path.axis", {d: `M${left} ${bottom}H${right}${x.ticks.map(([at]) => `M${at} ${bottom}v4`).join("")}`}),
      x.ticks.map(([at, label]) => h("text", {x: at, y: bottom + 17}, label)),
      h("text.name", {x: (left + right) / 2, y: height - 6}, x_title),
      lines.map(([d, kind]) => h("path.line", {class: kind, d})),
      dots.map(([cx, cy, kind, tip, spread, point]) => h("g.mark", {
        class: kind, onclick: point ? () => showPoint(point) : null,
      }, h("title", tip), spread && h("path", {d: `M${cx} ${spread[0]}V${spread[1]}`}), h("circle", {cx, cy, r: 3.4})))));
}

function parametersView({search, effects, box}) {
  if (!search && !effects) return h("div.card", notice("Nothing to compare yet", "These charts need a parameter that varies, and a point that has a score."));
  return [search && searchView(search, box), effects && effectsView(effects, box)];
}

function searchView([chart, shares], box) {
  return h("div", {id: "search"}, h("h2", "Progress, and which parameters mattered"),
    h("div.charts.of3", chart && smallChart(chart, box), shares.length > 0 && h("figure.card",
      h("figcaption", h("b", "Importance")),
      h("dl.shares", shares.map(([name, share]) => [h("dt", name), h("dd", bar(share)), h("dd.number", `${Math.round(100 * share)}%`)])),
      h("p.caption", "Each one's share in telling the best quarter of the points from the rest: PED-ANOVA on ranks, so that pruned points count. With few points, take it as a hint."))),
    h("p.caption", "Each point stands where its last job ended: as a dot, or as a mark on the axis if it has no score."));
}

function effectsView([charts, shown, scored, hasSpread, hasIncomplete, hasScoreless], box) {
  return h("div", h("h2", "The score by parameter"), h("div.charts.of3", charts.map(chart => smallChart(chart, box))),
    h("p.caption", `A dot is a point's mean${hasSpread ? ", and its whisker one deviation over seeds" : ""}. Click one to open it. `,
      charts.some(chart => chart.dots.some(dot => dot[2].startsWith("best"))) && "The best is orange. ",
      hasIncomplete && "A hollow one lacks some jobs. ", hasScoreless && "A mark on the axis was pruned, failed or is not finite. ",
      shown < scored && `Of ${count(scored)} points, ${shown} are drawn: the first by rank, and an even sample of the rest.`));
}

function timelineView({timeline, strip: [width, left]}) {
  if (!timeline) return h("div.card", notice("No job has started yet"));
  const [lanes, axis, height, states, pauses, isShaded, omitted] = timeline;
  return [
    h("div.toolbar", h("h2", "Jobs on each card"), h("span.counts", isShaded && h("span.state.running", "busy, and paler where partly idle"), states.map(stateDot))),
    h("figure.card.wide", {tabindex: 0}, h("svg", {viewBox: `0 0 ${width} ${height + 18}`, role: "img", "aria-label": "Jobs on each card over time"},
      axis.ticks.map(([at, label]) => [h("path.rule", {d: `M${at} 0V${height}`}), h("text", {x: at, y: height + 14}, label)]),
      lanes.map(([label, top, tall, bars]) => h("g.lane", h("text.left.name", {x: left - 10, y: top + tall / 2}, label),
        bars.map(([x, y, width, height, kind, tip, job]) => h("rect", {
          class: kind, x, y, width, height, rx: job ? 1.5 : null, onclick: job ? () => showJob({id: `job/${job}`}) : null,
        }, tip && h("title", tip))))),
      pauses.map(at => h("path.pause", {d: `M${at} 0V${height}`})))),
    h("p.caption", "Each job's latest attempt. ", !isShaded && "Click one to open it. ", pauses.length > 0 && "A dashed line stands for a long pause. ",
      omitted > 0 && `${count(omitted)} more cards are left out.`),
  ];
}

function framesView({frames}) {
  return frames?.length > 0 && [h("h2", "Sample frames"), h("div.charts.of3.frames", frames.map(([key, size, pictures]) =>
    h("figure.card", h("figcaption", h("b", key, h("small", ` ${spellNumber(size / 1000, 3)} kB`))),
      h("div", pictures.map(([name, src]) => h("img", {src, alt: `${name} of frame ${key}`, title: name})),
        !pictures.length && h("p.quiet", "No picture to show.")))))];
}
