-- How a job ends, what follows for the jobs that wait for it, and when a run is done.

local SKIPPED = because('dependency', 'the job that it runs after did not succeed')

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
        conclude(run, child_name, child, 'cancelled', because('cancelled', run.cancelled))
      else
        conclude(run, child_name, child, 'skipped', SKIPPED)
      end
    end
  end
end

-- Give a job its final state, with all that follows for other jobs.
function conclude(run, name, job, state, cause)
  job.cause, job.cancel, job.prune, job.needs = cause, nil, nil, nil
  if state ~= 'failed' then job.late = nil end
  move(run, name, job, job.state == 'running' and 'finish' or 'withdraw', state)
  if state == 'succeeded' then call('HDEL', run.key .. ':specs', name) end
  release_children(run, name, job)
  if job.drop then move(run, name, job, 'forget') end
end

local function cancel_job(run, name, job, why)
  if job.state == 'running' then
    job.cancel = why
    put_job(run, name, job)
  elseif not FINAL[job.state] then
    conclude(run, name, job, 'cancelled', because('cancelled', why))
    fill_window(run, job.stage)
  end
end

-- From here on nothing of the run starts, and its running jobs are told to stop. `op.cancel_rest` cancels the rest.
local function cancel_run(run, why)
  if run.cancelled or OVER[run.phase] then return end
  note(run, 'cancelled: ' .. why)
  set_run(run, 'cancelled', why)
  set_run(run, 'sweep', '0')
end

local function seal(run, first_stages)
  if run.phase ~= 'submitting' then return end
  move_run(run, 'seal', 'live')
  run.beginning = true
  for _, stage in ipairs(first_stages or {}) do fill_window(run, stage) end
  fit_windows(run)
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
