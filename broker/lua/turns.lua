-- Who runs next: the order in which messages reach workers. What a worker does with one is workers/policy.py.
--
-- Each queue has a list for each priority, and workers empty the more urgent lists first. A run keeps only WINDOW
-- messages there, and each claim adds its next one at the back, so runs take turns.
--
-- People come before runs. Each has a *line* beside the list: her own messages, in that same order. Jobs that ask for
-- no card have lines apart. When several people have lines, the first message of whoever is due moves to the front.
-- Workers may pop several before the ledger hears of one, or hold one for long, so a claim and a hold are checked too.
-- Only a message that lies in the list gives a right to a turn. So a job that no worker takes keeps nobody waiting.

local WINDOW = 4
local LOOK_AHEAD = 200 -- messages from the front that a new run's place is chosen among
local LEEWAY = 1.1 -- a job in a worker's hands stays there if its owner is within this factor of whoever is due

local function run_of_entry(entry)
  return entry:match('^[^/]+')
end

-- A run that has just begun goes behind one job of each other run, and not behind their whole windows.
local function push_in_turn(list, item, run_of_item)
  local items, seen = call('LRANGE', list, -LOOK_AHEAD, -1), {}
  for i = #items, 1, -1 do
    local run = run_of_item(items[i]) or i
    if seen[run] then return call('LINSERT', list, 'AFTER', items[i], item) end
    seen[run] = true
  end
  call('LPUSH', list, item)
end

-- Workers pop from the right, so that is the front.
local function push(list, item, place, run_of_item)
  if place == 'in turn' then return push_in_turn(list, item, run_of_item) end
  call(place == 'front' and 'RPUSH' or 'LPUSH', list, item)
end

-- The caller saves the record.
local function join_line(run, name, job, place)
  leave_line(run, name, job)
  job.line, unsorted[job.list] = asked_by(run, job.stage).unit .. ' ' .. run.owner, true
  push(line_key(job.list, job.line), run.id .. '/' .. name, place, run_of_entry)
  call('HSET', 'labq:lines:' .. job.list, job.line, size_of(run, job.stage).unit)
end

local function publish(run, name, job, front)
  local place = front and 'front' or run.beginning and 'in turn' or 'back'
  push(job.list, job.message, place, run_of)
  -- One that a worker could not run joins its line at the next look, or many such would keep the front for ever.
  if not job.unfit then join_line(run, name, job, place) end
  job.missing, job.unfit, run.beginning = nil, nil, false
  put_job(run, name, job)
  look_again(run, name, CHECK_S)
end

-- The first job of a line whose message is in the list. Those that workers have popped leave the line here.
local function head_of(list, line)
  local key = line_key(list, line)
  while true do
    local entry = call('LINDEX', key, -1)
    if not entry then
      call('HDEL', 'labq:lines:' .. list, line)
      return nil
    end
    local id, name = entry:match('^([^/]+)/(.*)$')
    local run = get_run(id)
    local job = get_job(run, name)
    local at = job and job.list == list and call('LPOS', list, job.message, 'RANK', -1)
    if at then return {run = run, name = name, job = job, at = at} end
    call('RPOP', key)
  end
end

-- The rule. Whoever has used less lately is due, unless another, with her next job, would hold no more than she does.
-- For jobs of one card that is: whoever holds fewer, and then whoever has used less. A job for several cards goes when
-- its owner has used less, at the latest.
--
-- `kind` picks among `lines`, the hash of a list's lines. `outside` has, by owner, jobs that compete from a worker's
-- hands. Returns the account of whoever is due, with her job as `head`.
local function who_is_due(list, lines, kind, outside)
  local owners, unit = {}, kind
  for owner, head in pairs(outside) do
    owners[#owners + 1] = owner
    if size_of(head.run, head.job.stage).unit == 'slots' then unit = 'slots' end
  end
  for i = 1, #lines, 2 do
    local its_kind, owner = lines[i]:match('^(%S+) (.*)$')
    if its_kind == kind then
      if not outside[owner] then owners[#owners + 1] = owner end
      if lines[i + 1] == 'slots' then unit = 'slots' end -- the queue's workers have no cards
    end
  end
  if #owners == 0 then return nil end
  local order, use_field, due = accounts_of(owners), unit .. '_use', nil
  for _, account in ipairs(order) do account.held, account.use = account[unit], account[use_field] end
  table.sort(order, function(one, other) return one.use < other.use or one.use == other.use and one.owner < other.owner end)
  for _, each in ipairs(order) do
    if not due or each.held < due.held then
      each.head = outside[each.owner] or head_of(list, kind .. ' ' .. each.owner)
      if each.head and (not due or each.held + size_of(each.head.run, each.head.job.stage).amount <= due.held) then
        due = each
      end
    end
  end
  return due
end

local function has_others_than(owner, lines)
  for i = 1, #lines, 2 do
    if lines[i]:match(' (.*)$') ~= owner then return true end
  end
  return false
end

-- Another person's job that goes before this one, which a worker has in hand; or nil. `outside` is as above.
local function goes_before(run, name, job, outside)
  local lines = call('HGETALL', 'labq:lines:' .. job.list)
  if not (next(outside) or has_others_than(run.owner, lines)) then return nil end
  outside[run.owner] = {run = run, name = name, job = job}
  local due = who_is_due(job.list, lines, asked_by(run, job.stage).unit, outside)
  local own = accounts[run.owner]
  if own.held <= due.held and own.use <= LEEWAY * due.use then return nil end
  return own.held + size_of(run, job.stage).amount > LEEWAY * due.held and due.head or nil
end

-- At the end of an operation. Of the two kinds, the one that was nearer the front stays so, and thus they alternate.
local function bring_due_forward(list)
  local lines = call('HGETALL', 'labq:lines:' .. list)
  if #lines < 4 or not has_others_than(lines[1]:match(' (.*)$'), lines) then return end
  local heads = {}
  for _, kind in ipairs({'cards', 'slots'}) do
    local due = who_is_due(list, lines, kind, {})
    heads[#heads + 1] = due and due.head or nil
  end
  table.sort(heads, function(one, other) return one.at < other.at end)
  for _, head in ipairs(heads) do
    call('LREM', list, -1, head.job.message)
    call('RPUSH', list, head.job.message)
  end
end

-- How many more messages a stage may have in the queue; less than 0 if it has too many. No stage has more than the run
-- may still start, and each claim fits them all again, which makes a limit exact.
local function room_in_window(run, stage)
  local size = run.paused and 0 or WINDOW
  if run.limit > 0 then
    size = math.max(0, math.min(size, run.limit - tonumber(call('HGET', run.key, 'n:running') or 0)))
  end
  return size - tonumber(call('HGET', run.key, 'window:' .. stage) or 0)
end

-- Keep ready jobs of a stage in the queue. Stages have a window each, as their resources may differ: jobs that no
-- worker can take must not keep the others out.
local function fill_window(run, stage)
  if run.phase ~= 'live' or run.cancelled then return end
  local room = room_in_window(run, stage)
  while room > 0 do
    local name = call('LPOP', run.key .. ':ready:' .. stage)
    if not name then return end
    local job = get_job(run, name)
    if job and job.state == 'waiting' and not job.needs then
      job.message, job.list = message_for(run, name, job), run.list
      job.order = move(run, name, job, 'publish', 'queued')
      publish(run, name, job)
      call('HINCRBY', run.key, 'window:' .. stage, 1)
      room = room - 1
    end
  end
end

-- Take a stage's latest messages back. One that a worker has popped is stale from here on.
local function recall(run, stage, count)
  local queued = {}
  for _, each in ipairs(leased_jobs(run)) do
    if each.job.state == 'queued' and each.job.stage == stage then queued[#queued + 1] = each end
  end
  table.sort(queued, function(one, other) return (one.job.order or 0) > (other.job.order or 0) end)
  for i = 1, math.min(count, #queued) do
    move(run, queued[i].name, queued[i].job, 'recall', 'waiting')
    call('LPUSH', run.key .. ':ready:' .. stage, queued[i].name)
  end
end

-- After a change in what a run may start.
local function fit_windows(run)
  for _, stage in ipairs(run.stages) do
    local room = room_in_window(run, stage)
    if room < 0 then recall(run, stage, -room) else fill_window(run, stage) end
  end
end

local function make_ready(run, name, job, front)
  call(front and 'LPUSH' or 'RPUSH', run.key .. ':ready:' .. job.stage, name)
  fill_window(run, job.stage)
end

local function faults_of(worker)
  return cjson.decode(call('HGET', 'labq:faults', worker) or '{}')
end

-- Why a worker gets no job of this owner's runs, or nil. One project proves nothing, since its script may need what
-- only other hosts have, and one user's projects prove nothing to other users.
local function why_set_aside(worker, owner)
  local owners, own_projects, causes = 0, 0, {}
  for name, projects in pairs(faults_of(worker)) do
    owners = owners + 1
    for _, cause in pairs(projects) do
      causes[#causes + 1] = cause
      if name == owner then own_projects = own_projects + 1 end
    end
  end
  if owners < 2 and own_projects < 2 then return nil end
  table.sort(causes)
  local form = '%s is set aside for all runs%s: jobs of several %s work elsewhere and fail there (%s). ' ..
    'Mend the host, then restart that worker'
  local label = worker:match('^(.*):') or worker -- host:pid
  return form:format(label, owners < 2 and ' of ' .. owner or '', owners < 2 and 'projects' or 'users', causes[1])
end
