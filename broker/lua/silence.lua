-- Hosts by SSH. Their jobs run on while the link is down, so a lease that runs out there only begins a *silence*. The
-- job moves when that has lasted the run's `host_timeout`. Even then the attempt may come back, until another is claimed.

local SILENT_CHECK_S = 1 -- between looks at a silent job, which is how soon a cancel ends it

-- A clock that stands still while no daemon ticks: when the hub sleeps, or is off.
local function hub_time()
  return now - tonumber(call('GET', 'labq:absence') or 0)
end

local heard -- the names of the hosts by SSH whose worker has ticked lately

local function is_heard(host, lease_s)
  if not heard then
    heard = {}
    for _, daemon in ipairs(call('ZRANGEBYSCORE', 'labq:daemons', now + lease_s / 2, '+inf')) do
      local readable, record = pcall(cjson.decode, call('HGET', 'labq:hosts', daemon))
      if readable and type(record) == 'table' and record.ssh_name then heard[record.ssh_name] = true end
    end
  end
  return heard[host]
end

local function end_silence(run, name, job, worker)
  if not (job.silent and job.silent[worker]) then return end
  job.silent[worker] = nil
  if not next(job.silent) then job.silent = nil end
  put_job(run, name, job)
end

-- A worker by SSH has not renewed its `lease`. Returns the verdict and the cause if that ends the attempt.
local function judge_silence(run, name, job, worker, lease, lease_s)
  local host, since = job.hosts[worker], job.silent and job.silent[worker]
  if is_heard(host, lease_s) then -- and does not speak of the job, as after its worker has died
    if not since then return 'lost', because('host_fault', 'its worker was lost') end
    end_silence(run, name, job, worker) -- it is just back, and may be about to
    call('ZADD', 'labq:leases', now + lease_s, lease)
    return
  end
  if not since then
    since, job.silent = hub_time() - lease_s, job.silent or {}
    job.silent[worker] = since
    put_job(run, name, job)
  end
  local timeout_s = run.host_timeout_s or 0
  call('ZADD', 'labq:sought', now + timeout_s + lease_s, host)
  if job.cancel or job.prune or job.stop or run.cancelled then
    note(run, ('%s is silent, so %s is stopped there only when it is reached again'):format(host, name))
    return 'stopped', because('stopped', 'it was asked to stop')
  end
  if job.halted then return 'lost', because('host_fault', 'a rank failed while ' .. host .. ' was silent') end
  if hub_time() - since >= timeout_s then
    note(run, ('%s has been silent for host_timeout, so %s counts as lost'):format(host, name))
    return 'lost', because('host_fault', host .. ' was silent for longer than host_timeout')
  end
  call('ZADD', 'labq:leases', now + SILENT_CHECK_S, lease)
end

-- Whether `a` is an attempt that was given up for its silence, and that nothing has replaced. A run that is done has
-- had its last word, which its consumer may be mailing.
local function is_late(run, job, a)
  return job and job.late and job.late.token == a.token and job.attempts == a.attempt and not job.needs
    and not (FINAL[job.state] and is_done(run))
end

local function reinstate(run, name, job)
  local late = job.late
  job.token, job.hosts, job.leader, job.lost, job.late, job.cause = late.token, late.hosts, late.leader, late.lost, nil, nil
  if late.held then take_hold(run, job, late.held) end
  move(run, name, job, 'reinstate', 'running')
  note(run, ('%s is back, and its attempt at %s counts'):format(job.hosts[job.leader], name))
end

-- A run's jobs whose host is silent.
function op.silences(a)
  local run, found = get_run(a.run), {}
  for _, each in ipairs(run and leased_jobs(run) or {}) do
    for worker, since in pairs(each.job.silent or {}) do
      local silent_s = hub_time() - since
      if not found[each.name] or found[each.name].silent_s < silent_s then
        local left_s = math.max(0, (run.host_timeout_s or 0) - silent_s)
        found[each.name] = {host = each.job.hosts[worker], silent_s = silent_s, left_s = left_s}
      end
    end
  end
  return found
end

-- The hosts that went silent with a job. The hub keeps calling them after its run has ended, to have that job stopped.
function op.sought()
  call('ZREMRANGEBYSCORE', 'labq:sought', '-inf', now)
  local found = {}
  for _, host in ipairs(call('ZRANGE', 'labq:sought', 0, -1)) do found[host] = true end
  return found
end
