// Filtering and sorting rows. Nothing here changes a number.

const COMPARISONS = {"<": (a, b) => a < b, ">": (a, b) => a > b, "<=": (a, b) => a <= b, ">=": (a, b) => a >= b};

// From `lr=1e-3,1e-2 method!=erm acc>90 failed`. Gives `row` and `job`, which say whether one fits, or else `error`.
function filterOf(text, model) {
  const columns = [...model.params, ...model.metrics, ...Object.values(model.own)], ofRows = [], ofJobs = [], words = [];
  for (const quoted of text.replace(/\s*(!=|[<>=]=?)\s*/g, "$1").match(/(?:"[^"]*"?|[^\s"])+/g) ?? []) {
    const word = quoted.replaceAll('"', ""), [, name, sign, wanted] = quoted[0] !== '"' && word.match(/^([^<>=!]+)(!=|[<>=]=?)(.*)$/) || [];
    if (!name) {
      words.push(word.toLowerCase());
      continue;
    }
    const column = columns.find(each => each.name === name || each.label === name);
    if (!column) return {error: `There is no column ${name}. There are: ${columns.map(each => each.name).join(", ")}.`};
    if (!wanted) continue;
    if (sign in COMPARISONS && numberIn(wanted) === null) return {error: `${sign} compares numbers, and ${wanted} is none.`};
    (column.ofJobs ? ofJobs : ofRows).push(testOf(column, sign, wanted));
  }
  const paramWords = point => point.words ??= model.params.map(column => column.text(point)).join("\n").toLowerCase();
  const jobWords = job => job.words ??= [job.name, job.state, job.cause, job.where, job.dataset?.[1]].join("\n").toLowerCase();
  const job = each => ofJobs.every(test => test(each))
    && words.every(word => paramWords(each.point).includes(word) || jobWords(each).includes(word));
  const byJobs = row => row.jobs.some(job) || (!ofJobs.length && words.every(word => paramWords(row.point).includes(word)));
  return {job, row: row => ofRows.every(test => test(row)) && (row.kind === "job" ? job(row) : byJobs(row))};
}

function testOf(column, sign, wanted) {
  if (sign in COMPARISONS) return row => column.number(row) != null && COMPARISONS[sign](column.number(row), Number(wanted));
  const texts = [wanted, ...wanted.split(",")], numbers = texts.map(numberIn).filter(each => each !== null);
  return row => (texts.includes(column.text(row)) || numbers.includes(column.number(row))) !== (sign === "!=");
}

// `order` has columns' names, each after + or -. Numbers come first, then text, then nothing, whichever way it goes.
function sorted(rows, columns, order) {
  const keys = order.flatMap(each => {
    const column = columns.find(({name}) => name === each.slice(1));
    return column ? [{sign: each[0] === "-" ? -1 : 1, numbers: rows.map(column.number), texts: rows.map(column.text)}] : [];
  });
  if (!keys.length) return rows;
  const compare = (a, b) => {
    for (const {sign, numbers, texts} of keys) {
      const [one, other] = [a, b].map(at => numbers[at] != null ? 0 : texts[at] ? 1 : 2);
      const gap = one - other || sign * (one === 0 ? numbers[a] - numbers[b] : collator.compare(texts[a], texts[b]));
      if (gap) return gap;
    }
    return 0;
  };
  return [...rows.keys()].sort(compare).map(at => rows[at]);
}

// A click sorts by one column, up and then down and then not at all. With Shift it adds to those that are sorted by.
function reordered(order, name, isAdded) {
  const now = order.find(each => each.slice(1) === name), next = !now ? [`+${name}`] : now[0] === "+" ? [`-${name}`] : [];
  if (!isAdded) return next;
  return now ? order.flatMap(each => each === now ? next : [each]) : [...order, ...next];
}
