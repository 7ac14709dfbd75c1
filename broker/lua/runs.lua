-- A run's life, from its submit to its close. RUN_MOVES has its phases. A resume opens it again, as a new generation.

local function keys_of(run)
  local keys = {run.key}
  for _, part in ipairs({'jobs', 'specs', 'children', 'changes', 'refusals'}) do
    keys[#keys + 1] = run.key .. ':' .. part
  end
  return keys
end

local function drop(run, name, job)
  if FINAL[job.state] then return move(run, name, job, 'forget') end
  job.drop = true
  cancel_job(run, name, job, 'it was taken out of the run')
end

-- Nobody would run the jobs of a stage that a resume takes out, so this cannot wait for a producer that may die.
local function drop_stages(run, former)
  local gone = {}
  for _, stage in ipairs(former) do gone[stage] = true end
  for _, stage in ipairs(run.stages) do gone[stage] = nil end
  if not next(gone) then return end
  for _, name in ipairs(call('HKEYS', run.key .. ':jobs')) do
    local job = get_job(run, name)
    if job and gone[job.stage] then drop(run, name, job) end
  end
  for stage in pairs(gone) do call('UNLINK', run.key .. ':ready:' .. stage) end
end

function op.open(a)
  local key = 'labq:run:' .. a.run
  local former = call('HGET', key, 'settings')
  if call('EXISTS', key) == 0 then call('UNLINK', unpack(keys_of({key = key}))) end -- it expired a moment ago
  call('HSET', key, 'generation', a.generation, 'settings', cjson.encode(a.settings), 'about', a.about,
    'secrets', a.secrets, 'home_secrets', a.home_secrets or '{}', 'seal_by', now + a.lease_s)
  call('HDEL', key, 'cancelled', 'sweep', 'remarks', 'bars', 'crowded', 'sizes', 'paused')
  -- What `labq limit` has set stands until the config's own key changes.
  if not former or cjson.decode(former).max_parallel ~= a.settings.max_parallel then call('HSET', key, 'limit', a.limit) end
  call('PERSIST', 'labq:people')
  if a.growing then call('HSET', key, 'growing', a.generation) end
  call('DEL', key .. ':refusals')
  local run = get_run(a.run)
  if not run.phase or OVER[run.phase] then call('HSET', key, 'opened', now) end
  move_run(run, 'open', 'submitting')
  for _, each in ipairs(keys_of(run)) do call('PERSIST', each) end
  call('SADD', 'labq:runs', a.run)
  if former then drop_stages(run, cjson.decode(former).stages) end
  fit_windows(run)
end

local function depend(run, name, job, how, parent_name)
  local parent = parent_name and get_job(run, parent_name)
  if not parent then return end
  if not FINAL[parent.state] then
    job.needs = (job.needs or 0) + 1
    call('ZADD', run.key .. ':children', 0, parent_name .. ' ' .. how .. ' ' .. name)
  end
  return parent.state
end

local function schedule(run, new, job)
  call('HSET', run.key .. ':specs', new.name, new.spec)
  local parent = depend(run, new.name, job, 'after', new.after)
  depend(run, new.name, job, 'behind', new.behind)
  move(run, new.name, job, job.state and 'resume' or 'enter', 'waiting')
  if run.cancelled then
    conclude(run, new.name, job, 'cancelled', because('cancelled', run.cancelled))
  elseif parent == 'pruned' then
    conclude(run, new.name, job, 'pruned', because('pruned', 'the job that it runs after was pruned'))
  elseif FINAL[parent] and parent ~= 'succeeded' then
    conclude(run, new.name, job, 'skipped', SKIPPED)
  elseif not job.needs then
    make_ready(run, new.name, job)
  end
end

-- Jobs come after their parents. One with a `state` ended earlier and is only recorded. Any other is to be run, unless
-- it is under way or has succeeded.
function op.put_jobs(a)
  local run = get_run(a.run)
  if not run then return false end
  call('HSET', run.key, 'seal_by', now + a.lease_s)
  for _, new in ipairs(a.jobs) do
    local job = get_job(run, new.name)
    if job and not FINAL[job.state] then
      job.drop, job.cancel = nil, nil
      put_job(run, new.name, job)
      if new.spec then call('HSET', run.key .. ':specs', new.name, new.spec) end -- it may have gained a parameter
      if job.state == 'queued' and job.list ~= run.list then -- the run has a new queue, priority or hosts
        call('LREM', job.list, 0, job.message)
        leave_line(run, new.name, job)
        job.message, job.list = message_for(run, new.name, job), run.list
        publish(run, new.name, job)
      end
    elseif new.state then
      local how, before = job and 'correct' or 'enter', job and job.state
      if allows(JOB_MOVES, how, before, new.state) then
        local record = {state = before, stage = new.stage, attempts = new.attempts, outcome = new.outcome}
        move(run, new.name, record, how, new.state)
      end
    elseif not job then
      schedule(run, new, {stage = new.stage, attempts = new.attempts})
    elseif allows(JOB_MOVES, 'resume', job.state, 'waiting') then
      local attempts = math.max(job.attempts, new.attempts)
      if job.late then job.late.lost = nil end
      schedule(run, new, {state = job.state, stage = new.stage, attempts = attempts, late = job.late})
    end
  end
  return true
end

-- Take jobs out of a run. One that is running is stopped first.
function op.drop_jobs(a)
  local run = get_run(a.run)
  for _, name in ipairs(a.jobs) do
    local job = get_job(run, name)
    if job then drop(run, name, job) end
  end
end

function op.seal(a)
  local run = get_run(a.run)
  if run then seal(run, a.first) end
end

function op.cancel_job(a)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  if not job or FINAL[job.state] then return false end
  if not job.cancel then note(run, 'cancelling ' .. a.job .. ': ' .. a.why) end
  cancel_job(run, a.job, job, a.why)
  return true
end

-- Jobs that are running are asked to stop, and end as pruned unless they succeed first.
function op.prune_jobs(a)
  local run = get_run(a.run)
  for _, name in ipairs(a.jobs) do
    local job = get_job(run, name)
    if job and job.state == 'running' then
      job.prune = a.cause
      put_job(run, name, job)
    elseif job and not FINAL[job.state] then
      conclude(run, name, job, 'pruned', a.cause)
    end
  end
  for _, stage in ipairs(run and run.stages or {}) do fill_window(run, stage) end
end

function op.stop_growing(a)
  local run = get_run(a.run)
  if run and run.generation == a.generation and call('HDEL', run.key, 'growing') == 1 then run.changed = true end
end

function op.cancel_run(a)
  local run = get_run(a.run)
  if not run or is_done(run) then return false end
  cancel_run(run, a.why)
  return true
end

-- Cancel the next batch of a cancelled run's jobs, so that a huge run never blocks Redis. Says whether more remain.
function op.cancel_rest(a)
  local run = get_run(a.run)
  local cursor = run and call('HGET', run.key, 'sweep')
  if not cursor then return false end
  local page = call('HSCAN', run.key .. ':jobs', cursor, 'COUNT', 1000)
  local alike, has_dependents = {}, call('EXISTS', run.key .. ':children') == 1
  for i = 1, #page[2], 2 do
    local name, record = page[2][i], page[2][i + 1]
    alike[record] = alike[record] or {}
    table.insert(alike[record], name)
  end
  for record, names in pairs(alike) do
    local job = cjson.decode(record)
    if job.state == 'waiting' and not (has_dependents or job.drop) then -- nothing follows from their end
      job.cause, job.cancel, job.prune, job.needs, job.late = because('cancelled', run.cancelled), nil, nil, nil, nil
      withdraw_alike(run, names, job, 'cancelled')
    elseif job.state ~= 'running' and not FINAL[job.state] then
      for _, name in ipairs(names) do
        job = get_job(run, name) -- not the scanned record: cancelling its parent may have moved it since
        if job then cancel_job(run, name, job, run.cancelled) end
      end
    end
  end
  if page[1] == '0' then call('HDEL', run.key, 'sweep') else call('HSET', run.key, 'sweep', page[1]) end
  return page[1] ~= '0'
end

-- A run's progress, and the records of up to `a.limit` jobs that moved since `a.cursor`.
function op.read(a)
  local run = get_run(a.run)
  if not run then return false end
  local fields = call('HMGET', run.key, 'opened', 'sweep', 'consumer_until', 'remarks', 'notes')
  local reply = {
    phase = run.phase, generation = run.generation, cancelled = run.cancelled, done = is_done(run),
    age_s = now - tonumber(fields[1]), cancelling = fields[2] ~= false, held = tonumber(fields[3] or 0) > now,
    remarks = fields[4], bars = run.bars, counts = {}, jobs = {}, read = 0,
    paused = run.paused, limit = run.limit, notes = fields[5],
  }
  reply.growing = is_growing(run)
  local counters = {}
  for _, state in ipairs(STATES) do counters[#counters + 1] = 'n:' .. state end
  for i, n in ipairs(call('HMGET', run.key, unpack(counters))) do reply.counts[counters[i]:sub(3)] = tonumber(n or 0) end
  if a.limit > 0 then
    local names = call('LRANGE', run.key .. ':changes', a.cursor, a.cursor + a.limit - 1)
    reply.read = #names
    local records = #names > 0 and call('HMGET', run.key .. ':jobs', unpack(names))
    for i, name in ipairs(names) do reply.jobs[name] = records[i] end
  end
  return reply
end

-- One consumer at a time holds a run. Takes or renews the hold; a lease of 0 gives it up.
function op.lease_run(a)
  local run = get_run(a.run)
  if not run or call('SISMEMBER', 'labq:runs', a.run) == 0 then return false end
  local holder = call('HMGET', run.key, 'consumer', 'consumer_until')
  if holder[1] ~= a.consumer and tonumber(holder[2] or 0) > now then return false end
  call('HSET', run.key, 'consumer', a.consumer, 'consumer_until', now + a.lease_s)
  return true
end

function op.set_bars(a)
  local run = get_run(a.run)
  if run and run.generation == a.generation then call('HSET', run.key, 'bars', cjson.encode(a.bars)) end
end

-- Jobs of this run work elsewhere, and fail on `a.worker`.
function op.blame(a)
  local faults = faults_of(a.worker)
  if not call('ZSCORE', 'labq:daemons', a.worker) then return end
  faults[a.owner] = faults[a.owner] or {}
  faults[a.owner][a.project] = a.cause
  call('HSET', 'labq:faults', a.worker, cjson.encode(faults))
end

function op.set_aside(a)
  return why_set_aside(a.worker, a.owner)
end

-- The workers that get none of a run's jobs, and why.
function op.bars(a)
  local run = get_run(a.run)
  if not run then return {} end
  for _, worker in ipairs(call('HKEYS', 'labq:faults')) do
    run.bars[worker] = why_set_aside(worker, run.owner) or run.bars[worker]
  end
  return run.bars
end

function op.mark_finished(a)
  local run = get_run(a.run)
  if not run or run.generation ~= a.generation or not is_done(run) then return false end
  if not OVER[run.phase] then move_run(run, 'finish', 'finished') end
  call('HSET', run.key, 'remarks', a.remarks)
  return true
end

function op.close(a)
  local run = get_run(a.run)
  if not run then
    call('SREM', 'labq:runs', a.run)
    return true
  end
  if run.generation ~= a.generation or not OVER[run.phase] then return false end
  if run.phase ~= 'closed' then move_run(run, 'close', 'closed') end
  call('SREM', 'labq:runs', a.run)
  forget_old_use()
  call('HDEL', run.key, 'secrets', 'home_secrets', 'consumer', 'consumer_until')
  for _, stage in ipairs(run.stages) do call('UNLINK', run.key .. ':ready:' .. stage) end
  call('UNLINK', run.key .. ':specs', run.key .. ':children', run.key .. ':refusals')
  -- The head expires first, so that nobody reads a run whose records are half gone.
  for i, key in ipairs(keys_of(run)) do call('EXPIRE', key, a.keep_s + (i > 1 and 1 or 0)) end
  return true
end
