-- The ledger. The files of this folder are joined into one script, after a header from ledger.py that defines VERSION,
-- WINDOW and LEGAL (the table of transitions). ARGV[1] names a function of `op` and ARGV[2] holds its arguments as JSON.
-- Every operation is atomic, judges time by Redis's clock, and may be repeated without harm.
--
-- labq:version               the version of this layout
-- labq:runs                  set: runs that are not closed
-- labq:leases                sorted set: "<run>/<job>" of queued and running jobs, by when to look at them again;
--                            and "<run>/<job>/<token>/<worker>" for each member of a running group
-- labq:calls                 hash: worker -> the waiting group that it is to join (groups.lua)
-- labq:daemons               sorted set: workers and consumers, by the end of their lease
-- labq:hosts                 hash: worker -> what it offers (hosts.py)
-- labq:mail-check:<consumer> empty while `labq doctor` asks, then the answer; expires (mail_check.py)
-- labq:clock                 when a daemon last ticked
-- labq:events                stream: "this run changed"
-- labq:run:<id>              hash: settings, phase, secrets, "n:<state>" counts, "window:<stage>" counts, the consumer,
--                            bars (worker -> why it gets no more of this run) and crowded (stage -> most jobs a card)
-- labq:run:<id>:jobs         hash: job -> record (below)
-- labq:run:<id>:specs        hash: job -> its spec, until it has succeeded
-- labq:run:<id>:ready:<stage>  list: waiting jobs that depend on nothing more
-- labq:run:<id>:children     sorted set, by text: "<parent> <after|behind> <child>"
-- labq:run:<id>:changes      list: the name of each job that moved; readers keep a cursor into it
-- labq:run:<id>:refusals     hash: worker -> why it cannot run this run's jobs
--
-- A job's record: state, stage, attempts (started so far), needs (unmet dependencies), failures, lost, token (of the
-- delivery that claimed it), cancel (a wish), drop (forget it when it ends), outcome (the worker's JSON, never parsed
-- here), cause (the ledger's own), alone (it shares no card), and while it is queued: message, list, missing.
-- A group across hosts also has since (its seniority), members (worker -> true, then its report), meeting and halted.
--
-- A search adds to these: `growing` in the run's hash while its consumer may add jobs, and `prune` (a wish) in a record.
--
-- Python's JSON (plans, specs, outcomes, secrets) is stored as text, since cjson rounds numbers and refuses NaN.

local op = {}
local call = redis.call
local clock = call('TIME')
local now = tonumber(clock[1]) + tonumber(clock[2]) / 1e6

local FINAL = {succeeded = true, failed = true, cancelled = true, skipped = true, pruned = true}
local CHECK_S = 4 -- between looks at whether a queued job's message is still there

local runs = {}

local function get_run(id)
  if runs[id] then return runs[id] end
  local key = 'labq:run:' .. id
  local found = call('HMGET', key, 'settings', 'phase', 'generation', 'cancelled', 'bars', 'crowded')
  local readable, run = pcall(cjson.decode, found[1])
  if not readable then return nil end -- absent, or damaged: that must not stop other runs
  run.bars, run.crowded = cjson.decode(found[5] or '{}'), cjson.decode(found[6] or '{}')
  run.id, run.key, run.phase, run.generation, run.cancelled = id, key, found[2], found[3], found[4]
  runs[id] = run
  return run
end

local function set_run(run, field, value)
  run[field], run.changed = value, true
  call('HSET', run.key, field, value)
end

local function get_job(run, name)
  local record = run and call('HGET', run.key .. ':jobs', name)
  return record and cjson.decode(record) or nil
end

local function put_job(run, name, job)
  call('HSET', run.key .. ':jobs', name, cjson.encode(job))
end

local function count(run, state, by)
  call('HINCRBY', run.key, 'n:' .. state, by)
end

local function announce(run, name)
  run.changed = true
  call('RPUSH', run.key .. ':changes', name)
end

local function look_again(run, name, after_s)
  call('ZADD', 'labq:leases', now + after_s, run.id .. '/' .. name)
end

local function forget(run, name, job)
  count(run, job.state, -1)
  call('HDEL', run.key .. ':jobs', name)
  call('HDEL', run.key .. ':specs', name)
  run.changed = true
end

-- The one place where a job changes state.
local function move(run, name, job, state)
  assert(LEGAL[job.state][state], 'illegal move from ' .. job.state .. ' to ' .. state)
  if job.state == 'queued' then
    call('HINCRBY', run.key, 'window:' .. job.stage, -1)
    call('LREM', job.list, 0, job.message)
    job.message, job.list, job.missing, job.since = nil, nil, nil, nil
  end
  job.members, job.meeting, job.halted = nil, nil, nil
  if job.state ~= 'waiting' and state ~= 'running' then call('ZREM', 'labq:leases', run.id .. '/' .. name) end
  count(run, job.state, -1)
  count(run, state, 1)
  job.state = state
  put_job(run, name, job)
  announce(run, name)
end

local function task_id(run, name, attempt)
  local id = redis.sha1hex(run.id .. '/' .. name .. '/' .. attempt)
  return table.concat({id:sub(1, 8), id:sub(9, 12), id:sub(13, 16), id:sub(17, 20), id:sub(21, 32)}, '-')
end

-- An attempt's arguments as Flower shows them. broker/tasks.py reads this back.
local function shown(run, name, attempt)
  local readable, spec = pcall(cjson.decode, call('HGET', run.key .. ':specs', name))
  local params = {}
  local function add(key, value) -- a value is its spelling and its data
    if value then params[#params + 1] = key .. '=' .. (type(value[1]) == 'string' and value[1] or cjson.encode(value[1])) end
  end
  if readable and type(spec) == 'table' then
    for key, value in pairs(spec.point or {}) do add(key, value) end
    table.sort(params)
    add('dataset', spec.dataset)
    add('seed', spec.seed)
  end
  if run.fixed ~= '' then params[#params + 1] = run.fixed end
  local text = table.concat(params, ', ')
  if #text > 600 then text = text:sub(1, 600):gsub('[\192-\255][\128-\191]*$', '') .. '...' end -- whole characters
  local form = "{'run': '%s', 'job': '%s', 'attempt': %d, 'params': '"
  return form:format(run.label, name, attempt) .. text .. "', 'run_id': '" .. run.id .. "'}"
end

-- A Celery task message (protocol 2) in kombu's Redis envelope. Writing it here puts the message and the state that
-- promises it in one atomic step. Each attempt has one task id, however often its message is sent.
local function message_for(run, name, job)
  local attempt = job.attempts + 1
  local id = task_id(run, name, attempt)
  local kwargs = {version = VERSION, run = run.id, job = name, stage = job.stage, attempt = attempt, alone = job.alone}
  return cjson.encode({
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    body = '[[],' .. cjson.encode(kwargs) .. ',{}]',
    headers = {
      lang = 'py', task = run.task, id = id, root_id = id, retries = 0, ignore_result = true, argsrepr = '()',
      kwargsrepr = shown(run, name, attempt),
    },
    properties = {
      correlation_id = id, delivery_tag = id, delivery_mode = 2, priority = run.priority,
      delivery_info = {exchange = '', routing_key = run.queue},
    },
  })
end

-- A run that has just begun goes behind one job of each other run, and not behind their whole windows.
local function push_in_turn(list, message)
  local messages, seen = call('LRANGE', list, -200, -1), {}
  for i = #messages, 1, -1 do
    local run = messages[i]:match("'run': '([^']*)'") or i
    if seen[run] then return call('LINSERT', list, 'AFTER', messages[i], message) end
    seen[run] = true
  end
  call('LPUSH', list, message)
end

-- Workers pop from the right, so that is the front.
local function publish(run, name, job, front)
  job.missing = nil
  put_job(run, name, job)
  if run.beginning then
    run.beginning = false
    push_in_turn(job.list, job.message)
  else
    call(front and 'RPUSH' or 'LPUSH', job.list, job.message)
  end
  look_again(run, name, CHECK_S)
end

-- Keep up to WINDOW ready jobs of a stage in the queue. Stages have a window each, as their resources may differ: jobs
-- that no worker can take must not keep the others out.
local function fill_window(run, stage)
  if run.phase ~= 'live' or run.cancelled then return end
  local room = WINDOW - tonumber(call('HGET', run.key, 'window:' .. stage) or 0)
  while room > 0 do
    local name = call('LPOP', run.key .. ':ready:' .. stage)
    if not name then return end
    local job = get_job(run, name)
    if job and job.state == 'waiting' and not job.needs then
      job.message, job.list = message_for(run, name, job), run.list
      move(run, name, job, 'queued')
      publish(run, name, job)
      call('HINCRBY', run.key, 'window:' .. stage, 1)
      room = room - 1
    end
  end
end

local function make_ready(run, name, job, front)
  call(front and 'LPUSH' or 'RPUSH', run.key .. ':ready:' .. job.stage, name)
  fill_window(run, job.stage)
end

local conclude

local function release_children(run, name, job)
  local key, from, to = run.key .. ':children', '[' .. name .. ' ', '(' .. name .. '!'
  local entries = call('ZRANGEBYLEX', key, from, to)
  if #entries > 0 then call('ZREMRANGEBYLEX', key, from, to) end
  for _, entry in ipairs(entries) do
    local how, child_name = entry:match('^%S+ (%S+) (%S+)$')
    local child = get_job(run, child_name)
    if child and child.state == 'waiting' and child.needs then
      if how == 'behind' or job.state == 'succeeded' then
        child.needs = child.needs > 1 and child.needs - 1 or nil
        put_job(run, child_name, child)
        if not child.needs then make_ready(run, child_name, child) end
      elseif job.state == 'pruned' then
        conclude(run, child_name, child, 'pruned', job.cause)
      elseif run.cancelled and job.state == 'cancelled' then
        conclude(run, child_name, child, 'cancelled', run.cancelled)
      else
        conclude(run, child_name, child, 'skipped', 'the job that it runs after did not succeed')
      end
    end
  end
end

-- Give a job its final state, with all that follows for other jobs.
function conclude(run, name, job, state, cause)
  job.cause, job.cancel, job.prune, job.needs = cause, nil, nil, nil
  move(run, name, job, state)
  if state == 'succeeded' then call('HDEL', run.key .. ':specs', name) end
  release_children(run, name, job)
  if job.drop then forget(run, name, job) end
end

local function cancel_job(run, name, job, cause)
  if job.state == 'running' then
    job.cancel = cause
    put_job(run, name, job)
  elseif not FINAL[job.state] then
    conclude(run, name, job, 'cancelled', cause)
    fill_window(run, job.stage)
  end
end

-- From here on nothing of the run starts, and its running jobs are told to stop. `op.sweep` cancels the rest.
local function cancel_run(run, cause)
  if run.cancelled or run.phase == 'finished' then return end
  set_run(run, 'cancelled', cause)
  set_run(run, 'sweep', '0')
end

local function seal(run)
  if run.phase ~= 'submitting' then return end
  set_run(run, 'phase', 'live')
  run.beginning = true
  for _, stage in ipairs(run.stages) do fill_window(run, stage) end
  run.beginning = false
end

local function is_growing(run)
  return not run.cancelled and call('HGET', run.key, 'growing') == run.generation
end

local function is_done(run)
  if run.phase == 'submitting' or is_growing(run) then return false end
  for _, n in ipairs(call('HMGET', run.key, 'n:waiting', 'n:queued', 'n:running')) do
    if tonumber(n or 0) > 0 then return false end
  end
  return true
end
