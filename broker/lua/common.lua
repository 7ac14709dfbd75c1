-- The ledger. The files of this folder are joined into one script, after a header from ledger.py that defines the
-- constants shared with Python. ARGV[1] names a function of `op` and ARGV[2] holds its arguments as JSON.
-- Every operation is atomic, judges time by Redis's clock, and may be repeated without harm.
--
-- labq:version               the version of this layout
-- labq:runs                  set: runs that are not closed
-- labq:leases                sorted set: "<run>/<job>" of queued and running jobs, by when to look at them again;
--                            and "<run>/<job>/<token>/<worker>" for each member of a running group
-- labq:calls                 hash: worker -> the waiting group that it is to join (groups.lua)
-- labq:daemons               sorted set: workers and consumers, by the end of their lease
-- labq:hosts                 hash: worker -> its record, with what it offers (hosts.py)
-- labq:faults                hash: worker -> owner -> project -> how its jobs failed there alone, since the last success
-- labq:consumers             hash: consumer -> its record
-- labq:mail-check:<consumer> empty while `labq doctor` asks, then the answer; expires (mail_check.py)
-- labq:people                hash: owner -> what she holds and has used lately (people.lua)
-- labq:lines:<list>          hash: "<cards|slots> <owner>" -> the unit that her jobs turned out to hold (turns.lua)
-- labq:line:<list> <cards|slots> <owner>  list: "<run>/<job>" of her messages in that list
-- labq:clock                 when a daemon last ticked
-- labq:absence               seconds in all for which none did (silence.lua)
-- labq:sought                sorted set: hosts by SSH that went silent with a job, by until when the hub calls them
-- labq:events                stream: "this run changed"
-- labq:run:<id>              hash: settings, phase, secrets, "n:<state>" counts, "window:<stage>" counts, the consumer,
--                            bars (worker -> why it gets no more of this run) and crowded (stage -> most jobs a card),
--                            sizes (stage -> what its last job held), paused (by whom), limit, and notes for its log
-- labq:run:<id>:jobs         hash: job -> record (below)
-- labq:run:<id>:specs        hash: job -> its spec, until it has succeeded
-- labq:run:<id>:ready:<stage>  list: waiting jobs that depend on nothing more
-- labq:run:<id>:children     sorted set, by text: "<parent> <after|behind> <child>"
-- labq:run:<id>:changes      list: the name of each job that moved; readers keep a cursor into it
-- labq:run:<id>:refusals     hash: worker -> why it cannot run this run's jobs
--
-- A job's record: state, stage, attempts (started so far), needs (unmet dependencies), failures, lost, token (of the
-- delivery that claimed it), cancel (a wish), drop (forget it when it ends), outcome (the worker's JSON, never parsed
-- here), cause (the ledger's own), alone (it shares no card), while it is queued: message, list, line, order, missing,
-- unfit (a worker could not run it), and while it runs: held (its unit and amount), stop (a wish, of `pause --now`).
-- A group across hosts also has since (its seniority), members (worker -> true, then its report), meeting and halted.
-- An attempt with hosts by SSH has hosts (worker -> its host's name), leader (the worker that claimed it) and silent
-- (worker -> since when). Once it is given up for silence, late has what is needed to reinstate it.
--
-- A search adds to these: `growing` in the run's hash while its consumer may add jobs, and `prune` (a wish) in a record.
--
-- Python's JSON (plans, specs, outcomes, secrets) is stored as text, since cjson rounds numbers and refuses NaN.

local op = {}
local call = redis.call
local clock = call('TIME')
local now = tonumber(clock[1]) + tonumber(clock[2]) / 1e6

local FINAL = {succeeded = true, failed = true, cancelled = true, skipped = true, pruned = true}
local OVER = {finished = true, closed = true}
local CHECK_S = 4 -- between looks at whether a queued job's message is still there

local runs = {}
local unsorted = {} -- the lists in which somebody else may be due after this operation

local function get_run(id)
  if runs[id] then return runs[id] end
  local key = 'labq:run:' .. id
  local found = call('HMGET', key, 'settings', 'phase', 'generation', 'cancelled', 'bars', 'crowded', 'sizes', 'paused',
    'limit')
  local readable, run = pcall(cjson.decode, found[1])
  if not readable then return nil end -- absent, or damaged: that must not stop other runs
  run.bars, run.crowded = cjson.decode(found[5] or '{}'), cjson.decode(found[6] or '{}')
  run.id, run.key, run.phase, run.generation, run.cancelled = id, key, found[2], found[3], found[4]
  run.sizes, run.paused, run.limit = found[7] and cjson.decode(found[7]) or {}, found[8], tonumber(found[9]) or 0
  run.owner = run.owner or run.label:match('^(.-)%-%d+%-') or run.label -- version 1 has only the label
  runs[id] = run
  return run
end

local function set_run(run, field, value)
  run[field], run.changed = value, true
  call('HSET', run.key, field, value)
end

-- A line for the run's log. The consumer writes it, since whoever caused it may not be allowed to.
local function note(run, text)
  local notes = cjson.decode(call('HGET', run.key, 'notes') or '{}')
  notes[#notes + 1] = {number = call('HINCRBY', run.key, 'last_note', 1), text = text}
  set_run(run, 'notes', cjson.encode(notes))
end

local function allows(moves, how, before, after)
  return moves:find('(' .. how .. ' ' .. (before or 'none') .. ' ' .. (after or 'none') .. ')', 1, true)
end

local function check(moves, how, before, after)
  if allows(moves, how, before, after) then return end
  error(('cannot %s from %s to %s'):format(how, tostring(before), tostring(after)))
end

-- The one place where a run changes phase.
local function move_run(run, how, phase)
  check(RUN_MOVES, how, run.phase, phase)
  set_run(run, 'phase', phase)
end

-- Why a job did not succeed: a CauseCode for programs, and a line for people.
local function because(code, text)
  return {code = code, text = text}
end

local function get_job(run, name)
  local record = run and call('HGET', run.key .. ':jobs', name)
  return record and cjson.decode(record) or nil
end

local function put_job(run, name, job)
  call('HSET', run.key .. ':jobs', name, cjson.encode(job))
end

local function look_again(run, name, after_s)
  call('ZADD', 'labq:leases', now + after_s, run.id .. '/' .. name)
end

-- The queued and the running jobs, of one run or of all.
local function leased_jobs(only)
  local found = {}
  for _, member in ipairs(call('ZRANGE', 'labq:leases', 0, -1)) do
    local id, name = member:match('^([^/]+)/([^/]+)$')
    local run = id and (not only or id == only.id) and get_run(id)
    local job = get_job(run, name)
    if job then found[#found + 1] = {run = run, name = name, job = job} end
  end
  return found
end

local function line_key(list, line)
  return 'labq:line:' .. list .. ' ' .. line
end

local function leave_line(run, name, job)
  if not job.line then return end
  local key = line_key(job.list, job.line)
  call('LREM', key, -1, run.id .. '/' .. name)
  if call('EXISTS', key) == 0 then call('HDEL', 'labq:lines:' .. job.list, job.line) end
  job.line, unsorted[job.list] = nil, true
end

-- With `withdraw_alike`, the one place where a job changes state. A job without a state is one that the ledger does not
-- know. Returns the number of this change within its run.
local function move(run, name, job, how, state)
  check(JOB_MOVES, how, job.state, state)
  if job.state == 'queued' then
    call('HINCRBY', run.key, 'window:' .. job.stage, -1)
    call('LREM', job.list, 0, job.message)
    leave_line(run, name, job)
    job.message, job.list, job.missing, job.since, job.order, job.unfit = nil, nil, nil, nil, nil, nil
  end
  job.members, job.meeting, job.halted, job.silent = nil, nil, nil, nil
  if state ~= 'running' then job.hosts, job.leader = nil, nil end
  if how == 'requeue' or how == 'recall' or how == 'finish' or how == 'withdraw' then
    call('ZREM', 'labq:leases', run.id .. '/' .. name)
  end
  if job.state then call('HINCRBY', run.key, 'n:' .. job.state, -1) end
  job.state, run.changed = state, true
  if not state then
    call('HDEL', run.key .. ':jobs', name)
    return call('HDEL', run.key .. ':specs', name)
  end
  call('HINCRBY', run.key, 'n:' .. state, 1)
  put_job(run, name, job)
  -- Readers take a job that they have not heard of for one that waits and has never run.
  if how ~= 'enter' or state ~= 'waiting' or job.attempts > 0 then return call('RPUSH', run.key .. ':changes', name) end
end

-- `move` for many waiting jobs that have the same record and end alike, at the cost of four commands in all.
local function withdraw_alike(run, names, job, state)
  check(JOB_MOVES, 'withdraw', 'waiting', state)
  job.state, run.changed = state, true
  local record, fields = cjson.encode(job), {}
  for i, name in ipairs(names) do fields[2 * i - 1], fields[2 * i] = name, record end
  call('HSET', run.key .. ':jobs', unpack(fields))
  call('RPUSH', run.key .. ':changes', unpack(names))
  call('HINCRBY', run.key, 'n:waiting', -#names)
  call('HINCRBY', run.key, 'n:' .. state, #names)
end
