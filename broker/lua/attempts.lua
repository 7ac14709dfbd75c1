-- An attempt, from its message to its end. `a.run`, `a.job` and `a.attempt` say which; `a.token` names the delivery.

local function is_awaited(job, a)
  return job and job.state == 'queued' and job.attempts + 1 == a.attempt
end

local function is_current(job, a)
  return job and job.state == 'running' and job.attempts == a.attempt and job.token == a.token
end

-- `a.held` is what the worker has booked. `a.hosts` names the hosts of those of its workers that are reached by SSH.
function op.claim(a)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  if not is_current(job, a) then -- else the reply was lost, and this is the same claim again
    if not is_awaited(job, a) or run.cancelled then return {answer = 'stale'} end
    local is_barred = run.bars[a.worker] or why_set_aside(a.worker, run.owner)
    if run.generation ~= a.generation or is_barred then return {answer = 'replanned'} end
    if goes_before(run, a.job, job, {}) then
      if not call('LPOS', job.list, job.message) then publish(run, a.job, job, true) end
      return {answer = 'not its turn'}
    end
    job.attempts, job.token, job.outcome, job.cause = a.attempt, a.token, a.outcome, nil
    job.hosts, job.leader, job.late = a.hosts, a.hosts and a.worker, nil
    take_hold(run, job, a.held)
    move(run, a.job, job, 'claim', 'running')
    call('HDEL', run.key .. ':refusals', a.worker)
    if run.limit > 0 then fit_windows(run) else fill_window(run, job.stage) end
  end
  look_again(run, a.job, a.lease_s)
  end_silence(run, a.job, job, a.worker)
  return {answer = 'claimed', spec = call('HGET', run.key .. ':specs', a.job)}
end

-- A worker does not start the job whose message it took. It returns to the front of the queue, or after a delay.
function op.give_back(a)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  if not is_awaited(job, a) then return end
  -- At the front again it would keep other runs out, until `op.cancel_rest` came to it.
  if run.cancelled then return cancel_job(run, a.job, job, run.cancelled) end
  if call('LPOS', job.list, job.message) then return end
  if a.delay_s > 0 then
    leave_line(run, a.job, job)
    job.missing, job.unfit = true, a.unfit or nil -- the next look publishes it
    put_job(run, a.job, job)
    look_again(run, a.job, a.delay_s)
  else
    publish(run, a.job, job, true)
  end
end

function op.refuse(a)
  if not a.why then return call('HDEL', 'labq:run:' .. a.run .. ':refusals', a.worker) end
  if call('SISMEMBER', 'labq:runs', a.run) == 1 then call('HSET', 'labq:run:' .. a.run .. ':refusals', a.worker, a.why) end
end

-- A worker holds a message until the job fits. Renews the hold, and says whether there is still reason for it.
-- `a.put_off` are other people's messages, which the worker has just given back for the sake of this one.
function op.hold(a)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  if not is_awaited(job, a) or run.cancelled or run.generation ~= a.generation then return false end
  look_again(run, a.job, a.lease_s)
  for _, list in ipairs(a.urgent_lists) do
    if call('LLEN', list) > 0 then return false end
  end
  local outside = {}
  for _, each in ipairs(a.put_off) do
    local other_run = get_run(each.run)
    local other = get_job(other_run, each.job)
    if is_awaited(other, each) and other.list == job.list
      and asked_by(other_run, other.stage).unit == asked_by(run, job.stage).unit then
      outside[other_run.owner] = {run = other_run, name = each.job, job = other}
    end
  end
  local first = goes_before(run, a.job, job, outside)
  if not first then return true end
  if not call('LPOS', job.list, first.job.message) then publish(first.run, first.name, first.job, true) end
  unsorted[job.list] = true
  return false
end

-- An attempt's processes are gone. Its cards go to the next job now, and its report may take a while yet.
function op.vacate(a)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  if not is_current(job, a) then return end
  let_go(run, job)
  put_job(run, a.job, job)
end

local function end_attempt(run, name, job, verdict, cause)
  let_go(run, job)
  job.stop = nil
  local spent = false
  if verdict == 'failed' then
    job.failures = (job.failures or 0) + 1
    spent = job.failures > run.retries
  elseif verdict == 'lost' then
    job.lost = (job.lost or 0) + 1
    spent = job.lost > run.max_lost
    if spent then
      cause = because('host_fault', 'it lost its worker more often than max_lost (' .. run.max_lost .. ') allows')
    end
  end
  local cancel = job.cancel or run.cancelled
  if verdict == 'succeeded' then
    conclude(run, name, job, verdict)
  elseif job.prune then
    conclude(run, name, job, 'pruned', job.prune)
  elseif spent then
    conclude(run, name, job, 'failed', cause)
    if run.fail_fast then cancel_run(run, 'another job failed, and the run was to fail fast') end
  elseif cancel then
    conclude(run, name, job, 'cancelled', because('cancelled', cancel))
  else
    job.cause = cause
    move(run, name, job, 'requeue', 'waiting')
    make_ready(run, name, job, true)
  end
  if run.limit > 0 then fit_windows(run) end
end

-- Returns the job's state, or false if the attempt no longer counts.
function op.finish(a)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  local counts_late = (a.verdict == 'succeeded' or a.verdict == 'failed') and is_late(run, job, a)
  if counts_late or is_current(job, a) then
    if run.generation ~= a.generation then return 'replanned' end -- its metrics may have to be read again
    if counts_late then reinstate(run, a.job, job) end
    job.outcome = a.outcome
    if a.verdict == 'succeeded' and a.worker then call('HDEL', 'labq:faults', a.worker) end
    if a.max_per_card then
      job.alone, run.crowded[job.stage] = true, math.min(a.max_per_card, run.crowded[job.stage] or a.max_per_card)
      call('HSET', run.key, 'crowded', cjson.encode(run.crowded))
    end
    end_attempt(run, a.job, job, a.verdict)
    if counts_late then fit_windows(run) end
  end
  return job and job.token == a.token and job.state or false
end

local function member_lease(a, worker)
  return table.concat({a.run, a.job, a.token, worker}, '/')
end

local function may_start_another(run)
  if run.paused or run.cancelled then return false end
  return run.limit == 0 or tonumber(call('HGET', run.key, 'n:running') or 0) < run.limit
end

-- Returns the order for a running attempt: go on, or stop since it was cancelled or paused, its group failed or it is stale.
local function renew(a, lease_s, worker)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  if is_late(run, job, a) and may_start_another(run) then
    reinstate(run, a.job, job)
    fit_windows(run)
  end
  if not is_current(job, a) then return 'stale' end
  end_silence(run, a.job, job, worker)
  if not (job.members and job.members[worker]) then
    look_again(run, a.job, lease_s)
  elseif job.members[worker] == true then
    call('ZADD', 'labq:leases', now + lease_s, member_lease(a, worker))
  end
  return (job.cancel or job.prune or run.cancelled) and 'cancel' or job.stop and 'stop' or job.halted and 'halt' or 'go'
end

-- The running attempts, for a Flower that did not hear them start.
function op.running()
  local found = {}
  for _, each in ipairs(leased_jobs()) do
    local run, name, job = each.run, each.name, each.job
    if job.state == 'running' then
      found[task_id(run, name, job.attempts)] = {name = run.task, kwargs = shown(run, name, job.attempts)}
    end
  end
  return found
end

-- End an attempt without its worker's word. A group across hosts cannot come back, since its other ranks are stopped.
local function give_up(run, name, job, verdict, cause)
  if job.silent and not job.members then
    job.late = {token = job.token, hosts = job.hosts, leader = job.leader, held = job.held, lost = job.lost}
  end
  job.token = nil
  end_attempt(run, name, job, verdict, cause)
end

-- The hub will not call this host again, so its jobs move now.
function op.forget_host(a)
  call('ZREM', 'labq:sought', a.host)
  for _, each in ipairs(leased_jobs()) do
    local job, is_there = get_job(each.run, each.name), false
    for _, host in pairs(job and job.hosts or {}) do is_there = is_there or host == a.host end
    if is_there then give_up(each.run, each.name, job, 'stopped', because('stopped', a.host .. ' was removed')) end
  end
end

-- The time to look at a job has come: its lease ran out, or its message may be gone.
local function reap(member, lease_s)
  local id, name, token, worker = member:match('^([^/]+)/([^/]+)/?([^/]*)/?(.*)')
  local run = get_run(id)
  local job = get_job(run, name)
  if token ~= '' then
    call('ZREM', 'labq:leases', member)
    if not (job and job.state == 'running' and job.token == token) then return end
  end
  if job and job.state == 'running' then
    local verdict, cause = 'lost', because('host_fault', 'its worker was lost')
    if token == '' then worker = job.leader end
    if job.hosts and job.hosts[worker] then verdict, cause = judge_silence(run, name, job, worker, member, lease_s) end
    if verdict then give_up(run, name, job, verdict, cause) end
  elseif not job or job.state ~= 'queued' then
    call('ZREM', 'labq:leases', member)
    if not job then recount() end
  elseif call('LPOS', job.list, job.message) then
    if not job.line then
      join_line(run, name, job, 'back')
      put_job(run, name, job)
    end
    look_again(run, name, CHECK_S)
  elseif job.missing then
    publish(run, name, job)
  else -- a worker may have popped it just now
    job.missing = true
    put_job(run, name, job)
    look_again(run, name, CHECK_S / 2)
  end
end
