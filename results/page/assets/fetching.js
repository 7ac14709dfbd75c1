// The source of the live page's data: questions to `labq ui`, asked again for as long as a view shows their answers.

const KEPT_ANSWERS = 24;
const answers = new Map();
let round = 0;  // counts the page's drawings. An answer that the latest one did not use is not asked for again
let token = "", connectionError = null;

// The browser keeps storage apart by port, which it does not do for cookies. The token leaves the address at once.
function takeToken() {
  const given = address.get("token");
  try {
    if (given) localStorage.setItem("token", given);
    token = localStorage.getItem("token") ?? "";
  } catch {
    token = given ?? token;  // storage is turned off, so it lasts until a reload
  }
  if (given) {
    answers.clear();
    choose({token: null});
  }
}

async function post(name, asked, version = "") {
  let reply;
  try {
    reply = await fetch(`api/${name}`, {method: "POST", body: JSON.stringify(asked), headers: {Authorization: `Bearer ${token}`, "X-Version": version}});
  } catch {
    throw Object.assign(new Error("labq ui does not answer. Was it stopped, or the ssh connection lost? This page keeps trying."), {isConnectionError: true});
  }
  if (!reply.ok) throw Object.assign(new Error((await reply.json()).error), {isConnectionError: reply.status === 401});
  return reply;
}

async function load(answer) {
  const {name, wanted, key, stamp} = answer, before = [answer.data, answer.error, answer.isStale, connectionError];
  answer.isBusy = true;
  try {
    const reply = await post(name, wanted, answer.version);
    if (reply.status !== 204) {
      answer.data = await (answer.read ?? (each => each.json()))(reply, answer.data);
      answer.version = reply.headers.get("X-Version") ?? "";
    }
    answer.asked = wanted;
    answer.error = connectionError = null;
    answer.dueAt = Date.now() + (typeof answer.every === "function" ? answer.every(answer.data) : answer.every);
  } catch (error) {
    if (error.isConnectionError) connectionError = error.message;
    answer.error = error.isConnectionError && answer.data !== undefined ? null : error.message;
    answer.dueAt = Date.now() + (error.isConnectionError || answer.every !== Infinity ? SLOW_MS : Infinity);
  }
  answer.isBusy = false;
  answer.isStale = key !== answer.key;
  if (answer.isStale || stamp !== answer.stamp) load(answer);
  if ([answer.data, answer.error, answer.isStale, connectionError].some((each, at) => each !== before[at])) redraw();
}

const source = {
  isLive: true,
  // Asks again `every` so many milliseconds, and when `stamp` changes. Questions that share a `slot` replace each
  // other, and the last answer stays in sight meanwhile.
  get(name, wanted, {slot, every = Infinity, stamp, read} = {}) {
    const key = name + JSON.stringify(wanted), answer = answers.get(slot ?? key) ?? {name};
    const isNew = answer.key !== key || answer.stamp !== stamp;
    answers.delete(slot ?? key);
    answers.set(slot ?? key, Object.assign(answer, {isStale: answer.isStale || answer.key !== key, key, wanted, every, stamp, read, round}));
    if (typeof every === "number") answer.dueAt = Math.min(answer.dueAt ?? Infinity, Date.now() + every);
    if (isNew && !answer.isBusy) load(answer);
    return answer;
  },
  smoothings: () => [1, 3, 10, 30, 100, 300],
  beginRound() {
    for (const [slot, answer] of answers) if (answers.size > KEPT_ANSWERS && answer.round < round) answers.delete(slot);
    round++;
  },
};

async function download(name, asked, filename) {
  try {
    const href = URL.createObjectURL(await (await post(name, asked)).blob());
    Object.assign(document.createElement("a"), {href, download: filename}).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  } catch (error) {
    announce(error.message, true);
  }
}

// For an <img>, which draws a picture and runs nothing.
function readPicture(reply) {
  return reply.blob().then(blob => new Promise(resolve => {
    const reader = Object.assign(new FileReader(), {onload: () => resolve(reader.result)});
    reader.readAsDataURL(blob);
  }));
}

takeToken();
addEventListener("hashchange", takeToken);
addEventListener("storage", takeToken);
setInterval(() => {
  for (const answer of document.hidden ? [] : answers.values()) {
    if (answer.round === round && !answer.isBusy && answer.dueAt <= Date.now()) load(answer);
  }
}, 100);
