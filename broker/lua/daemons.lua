-- What workers and consumers call about once a second.

-- Nobody could renew while Redis was down or frozen, so after a silence every lease starts afresh.
local function forgive_silence(lease_s)
  local before = tonumber(call('GETSET', 'labq:clock', now))
  local silence = now - (before or 0)
  if silence >= 0 and silence < lease_s / 2 then return end
  if before then call('INCRBYFLOAT', 'labq:absence', silence) end
  for _, member in ipairs(call('ZRANGEBYSCORE', 'labq:leases', '-inf', now + lease_s)) do
    call('ZADD', 'labq:leases', now + lease_s, member)
  end
end

function op.tick(a)
  forgive_silence(a.lease_s)
  call('ZADD', 'labq:daemons', now + a.lease_s, a.daemon)
  call('HSET', 'labq:' .. a.role, a.daemon, a.record)
  if a.host then call('ZREM', 'labq:sought', a.host) end

  local reply = {orders = {}, runs = {}}
  for _, attempt in ipairs(a.attempts) do reply.orders[attempt.token] = renew(attempt, a.lease_s, a.daemon) end
  local called = a.role == 'hosts' and get_call(a.daemon)
  if called and called.leader ~= a.daemon then reply.join_request = called.request end

  for _, member in ipairs(call('ZRANGEBYSCORE', 'labq:leases', '-inf', now, 'LIMIT', 0, 500)) do reap(member, a.lease_s) end
  for _, daemon in ipairs(call('ZRANGEBYSCORE', 'labq:daemons', '-inf', now)) do op.leave({daemon = daemon}) end

  for _, id in ipairs(call('SMEMBERS', 'labq:runs')) do
    local run = get_run(id)
    if run then
      -- Its producer died. What it had submitted runs; the consumer reports the rest as cancelled.
      if run.phase == 'submitting' and tonumber(call('HGET', run.key, 'seal_by')) < now then seal(run) end
      reply.runs[id] = {
        queue = run.queue, stages = run.stages, cardless = run.cardless, phase = run.phase, generation = run.generation,
        crowded = next(run.crowded) and run.crowded, owner = run.owner, is_paused = run.paused and true, hosts = run.hosts,
      }
    else
      call('SREM', 'labq:runs', id)
    end
  end
  return reply
end

function op.leave(a)
  call('ZREM', 'labq:daemons', a.daemon)
  call('HDEL', 'labq:hosts', a.daemon)
  call('HDEL', 'labq:consumers', a.daemon)
  call('HDEL', 'labq:calls', a.daemon)
  call('HDEL', 'labq:faults', a.daemon)
end

-- The records of the hosts or the consumers that live, which means that their lease has not run out.
function op.daemons(a)
  local live = {}
  for _, daemon in ipairs(call('ZRANGEBYSCORE', 'labq:daemons', now, '+inf')) do
    live[daemon] = call('HGET', 'labq:' .. a.role, daemon) or nil
  end
  return live
end
