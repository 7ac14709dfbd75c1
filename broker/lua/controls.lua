-- Pausing and limiting a live run. Both only narrow its windows (turns.lua), so no job is lost or ended.
-- `a.by` is the person, for the run's log. Each returns false if the run has ended.

local function get_live_run(id)
  local run = get_run(id)
  return run and not run.cancelled and not is_done(run) and run or nil
end

function op.pause(a)
  local run = get_live_run(a.run)
  if not run then return false end
  local stopped = 0
  for _, each in ipairs(a.stops and leased_jobs(run) or {}) do
    if each.job.state == 'running' and not each.job.stop then
      each.job.stop, stopped = true, stopped + 1
      put_job(run, each.name, each.job)
    end
  end
  if not run.paused or stopped > 0 then
    note(run, a.by .. ' paused the run' .. (stopped > 0 and ', and stopped its running jobs' or ''))
    set_run(run, 'paused', a.by)
  end
  fit_windows(run)
  return true
end

-- Also false if it is not paused.
function op.unpause(a)
  local run = get_live_run(a.run)
  if not (run and run.paused) then return false end
  call('HDEL', run.key, 'paused')
  run.paused, run.beginning = false, true
  note(run, a.by .. ' resumed the run')
  fit_windows(run)
  return true
end

-- A limit of 0 is none.
function op.limit(a)
  local run = get_live_run(a.run)
  if not run then return false end
  if run.limit ~= a.limit then
    local form = a.limit == 0 and "%s lifted the run's limit" or '%s limited the run to %d at once'
    note(run, form:format(a.by, a.limit))
    set_run(run, 'limit', a.limit)
  end
  fit_windows(run)
  return true
end

-- The consumer has written the notes up to this number into the run's log.
function op.noted(a)
  local run, rest = get_run(a.run), {}
  if not run then return end
  for _, each in ipairs(cjson.decode(call('HGET', run.key, 'notes') or '{}')) do
    if each.number > a.number then rest[#rest + 1] = each end
  end
  if #rest > 0 then call('HSET', run.key, 'notes', cjson.encode(rest)) else call('HDEL', run.key, 'notes') end
end
