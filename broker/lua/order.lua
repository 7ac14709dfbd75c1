-- Which of a run's own jobs goes next. results/order/rule.py decides that, and this carries it out.
--
-- Jobs only trade places within their stage. The places themselves stay, in the queue and in the owner's line, so turns
-- between stages, runs, people and priorities are as they were.

local PUSH_BATCH = 1000 -- Lua unpacks only a few thousand values at once

local function descending(one, other) return one > other end

-- A stage's messages that may change hands, and their places from the front on. One that a worker has popped is not
-- among them, nor is a group's that has begun to gather its hosts.
local function places_of(run, queued, wanted)
  local places = {jobs = {}, in_list = {}, in_line = {}, orders = {}}
  for _, each in ipairs(queued) do
    local job = each.job
    local is_free = wanted[each.name] and job.list == run.list and job.line and not job.since
    local in_list = is_free and call('LPOS', job.list, job.message)
    local in_line = in_list and call('LPOS', line_key(job.list, job.line), run.id .. '/' .. each.name)
    if in_line then
      places.jobs[each.name], places.line = job, job.line
      table.insert(places.in_list, in_list)
      table.insert(places.in_line, in_line)
      table.insert(places.orders, job.order or 0)
    end
  end
  table.sort(places.in_list, descending)
  table.sort(places.in_line, descending)
  table.sort(places.orders)
  return places
end

local function take_place(run, name, job, places, i)
  if job.state == 'waiting' then
    job.message, job.list, job.line = message_for(run, name, job), run.list, places.line
    move(run, name, job, 'publish', 'queued')
    call('HINCRBY', run.key, 'window:' .. job.stage, 1)
    look_again(run, name, CHECK_S)
  end
  job.order = places.orders[i]
  put_job(run, name, job)
  call('LSET', run.list, places.in_list[i], job.message)
  call('LSET', line_key(run.list, places.line), places.in_line[i], run.id .. '/' .. name)
end

local function order_stage(run, stage, names, queued)
  local key, wanted, is_ready, ready = run.key .. ':ready:' .. stage, {}, {}, {}
  for _, name in ipairs(names) do wanted[name] = true end
  for _, name in ipairs(call('LRANGE', key, 0, -1)) do
    if wanted[name] then is_ready[name] = true else ready[#ready + 1] = name end
  end
  local places, taken, displaced = places_of(run, queued, wanted), 0, {}
  for _, name in ipairs(names) do
    local job = places.jobs[name]
    if taken == #places.in_list then
      if job or is_ready[name] then ready[#ready + 1] = name end
      if job then displaced[name] = job end
    elseif job or is_ready[name] then
      job = job or get_job(run, name) -- the ready list may still name a job that has been cancelled
      if places.jobs[name] or job and job.state == 'waiting' and not job.needs then
        taken = taken + 1
        take_place(run, name, job, places, taken)
      end
    end
  end
  for name, job in pairs(displaced) do move(run, name, job, 'recall', 'waiting') end
  call('DEL', key)
  for i = 1, #ready, PUSH_BATCH do call('RPUSH', key, unpack(ready, i, math.min(#ready, i + PUSH_BATCH - 1))) end
end

-- `a.stages` has, for each stage, names in the order in which they should start. Those that are not ready are passed
-- over, and ready jobs that it leaves out stay ahead.
function op.order(a)
  local run = get_run(a.run)
  if not run or run.generation ~= a.generation or run.cancelled or OVER[run.phase] then return end
  local queued = {}
  for stage in pairs(a.stages) do queued[stage] = {} end
  for _, each in ipairs(run.phase == 'live' and leased_jobs(run) or {}) do
    if each.job.state == 'queued' and queued[each.job.stage] then table.insert(queued[each.job.stage], each) end
  end
  for stage, names in pairs(a.stages) do order_stage(run, stage, names, queued[stage]) end
end
