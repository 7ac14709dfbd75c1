-- What each person holds, and has used lately. turns.lua shares by it.
--
-- There are two units: cards, and slots for jobs without one. Amounts are thousandths, so that parts of a card add up.

local WHOLE = 1000
local ACCOUNT = '%d %d %.17g %.17g %.6f' -- cards and slots held, their use, and when that was reckoned

local accounts = {} -- by owner: those that this operation has read
local MEAN_LIFE_S = HALF_LIFE_S / math.log(2)

-- Use is held amount times seconds, of which each half-life leaves half.
local function account_of(owner, text)
  local cards, slots, card_use, slot_use, at = (text or ''):match('^(%d+) (%d+) (%S+) (%S+) (%S+)$')
  cards, slots = tonumber(cards) or 0, tonumber(slots) or 0
  local left = 0.5 ^ (math.max(0, now - (tonumber(at) or now)) / HALF_LIFE_S)
  local counted_s = (1 - left) * MEAN_LIFE_S
  accounts[owner] = {
    owner = owner, cards = cards, slots = slots,
    cards_use = (tonumber(card_use) or 0) * left + cards * counted_s,
    slots_use = (tonumber(slot_use) or 0) * left + slots * counted_s,
  }
  return accounts[owner]
end

local function accounts_of(owners)
  local found, texts = {}, nil
  for i, owner in ipairs(owners) do
    if not accounts[owner] then texts = texts or call('HMGET', 'labq:people', unpack(owners)) end
    found[i] = accounts[owner] or account_of(owner, texts[i])
  end
  return found
end

local function put_account(it)
  call('HSET', 'labq:people', it.owner, ACCOUNT:format(it.cards, it.slots, it.cards_use, it.slots_use, now))
end

local function all_accounts()
  return accounts_of(call('HKEYS', 'labq:people'))
end

local function charge(owner, unit, amount)
  local account = accounts_of({owner})[1]
  account[unit] = math.max(0, account[unit] + amount)
  put_account(account)
end

-- What a stage's config asks for. One that names no number of cards is taken to want one.
local function asked_by(run, stage)
  local cards = run.cards and run.cards[stage] or 1
  return {unit = cards > 0 and 'cards' or 'slots', amount = math.max(1, cards) * WHOLE}
end

-- What a stage's next job will hold: what its last one did, since only a worker knows what a request comes to.
local function size_of(run, stage)
  return run.sizes[stage] or asked_by(run, stage)
end

local function take_hold(run, job, held)
  local expected = size_of(run, job.stage)
  job.held = held or expected
  if job.held.unit ~= expected.unit or job.held.amount ~= expected.amount then
    run.sizes[job.stage] = held
    call('HSET', run.key, 'sizes', cjson.encode(run.sizes))
  end
  charge(run.owner, job.held.unit, job.held.amount)
end

local function let_go(run, job)
  if not job.held then return end
  charge(run.owner, job.held.unit, -job.held.amount)
  job.held, unsorted[run.list] = nil, true
end

-- A record that was deleted under a running job can no longer say what to take off its owner's account.
local function recount()
  for _, account in ipairs(all_accounts()) do
    account.cards, account.slots = 0, 0
    put_account(account)
  end
  for _, each in ipairs(leased_jobs()) do
    if each.job.held then charge(each.run.owner, each.job.held.unit, each.job.held.amount) end
  end
end

-- When a run closes. Use that no longer matters is dropped, and all of it expires once no run is open.
local function forget_old_use()
  for _, it in ipairs(all_accounts()) do
    if it.cards + it.slots == 0 and it.cards_use + it.slots_use < 1 then call('HDEL', 'labq:people', it.owner) end
  end
  if call('EXISTS', 'labq:runs') == 0 then call('EXPIRE', 'labq:people', math.ceil(20 * HALF_LIFE_S)) end
end

-- Everybody who has an open run or recent use, by name.
function op.people()
  local people = {}
  local function add(it)
    people[it.owner] = {
      name = it.owner, cards = it.cards / WHOLE, slots = it.slots / WHOLE, card_use_s = it.cards_use / WHOLE,
      slot_use_s = it.slots_use / WHOLE, waiting = 0, priorities = {},
    }
  end
  for _, account in ipairs(all_accounts()) do add(account) end
  for _, id in ipairs(call('SMEMBERS', 'labq:runs')) do
    local run = get_run(id)
    if run and not OVER[run.phase] then
      if not people[run.owner] then add(account_of(run.owner)) end
      local person, counts = people[run.owner], call('HMGET', run.key, 'n:waiting', 'n:queued')
      if not run.paused then person.waiting = person.waiting + tonumber(counts[1] or 0) + tonumber(counts[2] or 0) end
      local level = PRIORITY_NAMES[run.priority]
      person.priorities[level] = (person.priorities[level] or 0) + 1
    end
  end
  return people
end
