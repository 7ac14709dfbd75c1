// The paper's table and figure. The server makes both, with the code of `labq report` and `labq plot`.

function paperView(runs) {
  const keys = runs.map(run => run.key), stamp = JSON.stringify(runs.map(run => run.head.shares));
  const choices = source.get("choices", {runs: keys}, {stamp});
  if (!choices.data || choices.error) return h("section", {key: "paper"}, waiting(choices, "the run's parameters"));
  const {axes, metrics, values} = choices.data, isShaped = address.has("shaped"), get = name => address.get(`p.${name}`) ?? "";
  const shape = {
    rows: isShaped ? address.getAll("p.rows") : choices.data.rows, select: isShaped ? get("select") : choices.data.select,
    columns: address.getAll("p.columns"), metric: address.getAll("p.metric"),
  };
  const set = changes => choose({shaped: 1, ...Object.fromEntries(Object.entries({...shape, ...changes}).map(([name, value]) => [`p.${name}`, value]))});
  const asked = {
    runs: keys, ...shape, against: get("against"), spread: get("spread") || "std", digits: get("digits") ? Number(get("digits")) : null,
    where: get("where").split(/\s+/).filter(Boolean), ...(shape.select && get("better") && {[get("better")]: [shape.select]}), x: get("x"),
    width: Number(get("width")) || (axes.includes("dataset") || shape.columns.length || (shape.metric.length || metrics.length) > 1 ? 6.75 : 3.25),
  };
  const answer = source.get("paper", asked, {slot: `paper ${keys}`, stamp}), made = !answer.error && answer.data;
  const named = names => names.map(name => [name, name]), row = (label, ...controls) => h("div.choice", h("span", label), h("div", controls));
  const pick = (label, name, options, props) => select(label, options, name in shape ? shape[name] : get(name), value => set({[name]: value}), props);
  const rivals = [...shape.rows, ...shape.columns].filter(name => name !== "dataset").flatMap(name => (values[name] ?? []).map(value => `${name}=${value}`));
  return h("section.paper", {id: "paper", key: "paper"},
    h("div.card.padded.choices",
      row("Rows", chips("Rows", axes, shape.rows, rows => set({rows, columns: shape.columns.filter(name => !rows.includes(name)), against: null}))),
      row("Columns", chips("Columns", axes, shape.columns, columns => set({columns, rows: shape.rows.filter(name => !columns.includes(name)), against: null}))),
      row("Metrics", chips("Metrics shown", metrics, shape.metric, metric => set({metric}))),
      pick("Select by", "select", [["", "nothing"], ...named(metrics)]),
      pick("Better is", "better", [["", "as configured"], ["maximize", "higher"], ["minimize", "lower"]], {disabled: !shape.select}),
      pick("Test against", "against", [["", "nothing"], ...named(rivals)]),
      pick("±", "spread", [["", "deviation"], ["sem", "standard error"], ["ci", "95% interval"]]),
      pick("Decimals", "digits", [["", "to suit"], ...named(["0", "1", "2", "3", "4"])]),
      h("label.field", h("span", "Only"), h("input", {value: get("where"), placeholder: "name=a,b  name!=c", spellcheck: "false", onchange: event => set({where: event.target.value})})),
      h("p.caption", "Of the points that share a cell, the one with the best mean of the selecting metric is shown.")),
    h("div", {"aria-busy": answer.isStale},
      h("div.card.padded", waiting(answer, "the table") ?? [
        h("div.toolbar", h("h2", "Table"), copyButton("Copy LaTeX", made.latex, {class: "primary"}), copyButton("Copy Markdown", made.markdown), copyButton("Copy command", made.command)),
        made.sheets.map(sheetView), made.remarks.map(remark), h("pre.wrapped", {id: "table-command"}, made.command),
        h("details", h("summary", "LaTeX"), h("pre", {id: "latex"}, made.latex)),
      ]),
      made && figureView(asked, made, runs, [
        pick("Across", "x", [["", "steps"], ...named(axes)]), pick("Width", "width", [["", "to suit"], ["3.25", "one column"], ["6.75", "the page"]]),
      ])));
}

function sheetView({stub, columns, rows, notes}) {
  const hasGroups = columns.some(([group]) => group), groups = [];
  for (const [group] of columns) groups.at(-1)?.[0] === group ? groups.at(-1)[1]++ : groups.push([group, 1]);
  const cell = figure => !figure ? "" : [
    h(figure.is_best ? "b" : "span", figure.numbers[0] ?? "–"), figure.numbers[1] && h("small", ` ± ${figure.numbers[1]}`),
    figure.marks, figure.count && h("small", ` (${figure.count})`),
  ];
  return h("div", h("div.sheet", {tabindex: 0}, h("table",
    h("thead", hasGroups && h("tr", h("td", {colspan: stub.length}), groups.map(([group, colspan]) => h("th.group", {colspan}, group))),
      h("tr", stub.map(name => h("th", name)), columns.map(([, name]) => h("th.number", name)))),
    h("tbody", rows.map(([names, figures]) => h("tr", names.map(name => h("td", name)), figures.map(figure => h("td.number", cell(figure)))))))),
  h("p.caption", notes.join(" ")));
}

function figureView(asked, made, runs, controls) {
  const own = {...asked, against: "", digits: null}, stamp = runs.map(run => run.head.verdict).join();
  const preview = source.get("figure", {...own, format: "png"}, {slot: `figure ${asked.runs}`, stamp, read: readPicture});
  return h("div.card.padded", {"aria-busy": preview.isStale},
    h("div.toolbar", h("h2", "Figure"), controls,
      button("Download PDF", () => (announce("Drawing the figure…"), download("figure", own, "figure.pdf")), {class: "primary", disabled: Boolean(preview.error)}),
      copyButton("Copy command", made.figure_command)),
    waiting(preview, "the figure") ?? h("img.figure", {src: preview.data, alt: "The figure, with a line for each row and a panel for each column"}));
}
