-- A group across hosts. The worker that took its message leads: it calls the others, each books its share and answers
-- with an offer, and the leader claims for all. A worker has one call at a time, and an older group's replaces a
-- younger one's whole, so two groups never wait for each other and none starves.

local function get_call(worker)
  local text = call('HGET', 'labq:calls', worker)
  local found = text and cjson.decode(text)
  if found and found.ends > now then return found end
  if found then call('HDEL', 'labq:calls', worker) end
end

local function disband(token, kept)
  for _, worker in ipairs(call('HKEYS', 'labq:calls')) do
    local found = get_call(worker)
    if found and found.token == token and not (kept and kept[worker]) then call('HDEL', 'labq:calls', worker) end
  end
end

-- Call all of `a.workers` or none. Returns their offers so far, or false if the group has to stand back.
function op.gather(a)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  if not is_awaited(job, a) or run.cancelled or run.generation ~= a.generation then return disband(a.token) end
  job.since = job.since or math.floor(now * 1000)
  put_job(run, a.job, job)
  look_again(run, a.job, a.lease_s)
  local wanted, offers = {}, {}
  for _, worker in ipairs(a.workers) do
    local other = get_call(worker)
    if other and other.token ~= a.token and other.since <= job.since then return disband(a.token) end
    wanted[worker] = true
  end
  disband(a.token, wanted)
  for _, worker in ipairs(a.workers) do
    local found = get_call(worker)
    if found and found.token ~= a.token then
      disband(found.token)
      found = nil
    end
    found = found or {token = a.token, since = job.since, leader = a.worker, request = a.request}
    found.ends, offers[worker] = now + a.lease_s, found.offer
    call('HSET', 'labq:calls', worker, cjson.encode(found))
  end
  return {offers = offers}
end

function op.disband(a)
  disband(a.token)
end

-- When the group first called its workers, in milliseconds. It keeps that age however often it stands back.
function op.group_since(a)
  local job = get_job(get_run(a.run), a.job)
  return job and job.since or false
end

-- A member says that it is still there, with an offer once it has booked. It hears wait, go or off.
-- It may withdraw its offer, and hears off unless the leader has claimed already.
function op.answer(a)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  if is_current(job, a) and job.members and job.members[a.worker] then
    renew(a, a.lease_s, a.worker)
    return {answer = job.meeting and 'go' or 'wait', meeting = job.meeting}
  end
  local found = get_call(a.worker)
  if not found or found.token ~= a.token then return {answer = 'off'} end
  found.offer = not a.withdraw and a.offer or nil
  call('HSET', 'labq:calls', a.worker, cjson.encode(found))
  return {answer = a.withdraw and 'off' or 'wait'}
end

function op.claim_group(a)
  local run = get_run(a.run)
  if is_current(get_job(run, a.job), a) then return op.claim(a) end
  for _, worker in ipairs(a.members) do
    local found = get_call(worker)
    if not (found and found.token == a.token and found.offer) then return {answer = 'replanned'} end
  end
  disband(a.token)
  local reply = op.claim(a)
  if reply.answer == 'claimed' then
    local job = get_job(run, a.job)
    job.members = {}
    for _, worker in ipairs(a.members) do job.members[worker] = true end
    put_job(run, a.job, job)
    for _, worker in ipairs(a.members) do renew(a, a.lease_s, worker) end
  end
  return reply
end

-- Share what a running group must know: where to meet, that a rank has failed, or how a member's ranks ended.
function op.confer(a)
  local run = get_run(a.run)
  local job = get_job(run, a.job)
  if not (is_current(job, a) and job.members) then return false end
  job.meeting = a.meeting or job.meeting
  job.halted = job.halted or (a.halt and a.worker) or nil
  if a.report then
    job.members[a.worker] = a.report
    call('ZREM', 'labq:leases', member_lease(a, a.worker))
    end_silence(run, a.job, job, a.worker)
  end
  if a.meeting or a.halt or a.report then put_job(run, a.job, job) end
  return {halted = job.halted, members = job.members}
end
