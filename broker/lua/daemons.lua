-- What workers and consumers call about once a second, and the script's entry point.

-- Nobody could renew while Redis was down or frozen, so after a silence every lease starts afresh.
local function forgive_silence(lease_s)
  local silence = now - tonumber(call('GETSET', 'labq:clock', now) or 0)
  if silence >= 0 and silence < lease_s / 2 then return end
  for _, member in ipairs(call('ZRANGEBYSCORE', 'labq:leases', '-inf', now + lease_s)) do
    call('ZADD', 'labq:leases', now + lease_s, member)
  end
end

function op.tick(a)
  forgive_silence(a.lease_s)
  call('ZADD', 'labq:daemons', now + a.lease_s, a.daemon)
  if a.host then call('HSET', 'labq:hosts', a.daemon, a.host) end

  local reply = {orders = {}, runs = {}}
  for _, attempt in ipairs(a.attempts) do reply.orders[attempt.token] = renew(attempt, a.lease_s, a.daemon) end
  local called = a.host and get_call(a.daemon)
  if called and called.leader ~= a.daemon then reply.summons = called.summons end

  for _, member in ipairs(call('ZRANGEBYSCORE', 'labq:leases', '-inf', now, 'LIMIT', 0, 500)) do reap(member) end
  for _, daemon in ipairs(call('ZRANGEBYSCORE', 'labq:daemons', '-inf', now)) do op.leave({daemon = daemon}) end

  for _, id in ipairs(call('SMEMBERS', 'labq:runs')) do
    local run = get_run(id)
    if run then
      -- Its producer died. What it had submitted runs; the consumer reports the rest as cancelled.
      if run.phase == 'submitting' and tonumber(call('HGET', run.key, 'seal_by')) < now then seal(run) end
      reply.runs[id] = {
        queue = run.queue, stages = run.stages, cardless = run.cardless, phase = run.phase, generation = run.generation,
        crowded = next(run.crowded) and run.crowded,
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
  call('HDEL', 'labq:calls', a.daemon)
end

-- Each live daemon, with what it offers if it is a worker.
function op.daemons()
  local live = {}
  for _, daemon in ipairs(call('ZRANGEBYSCORE', 'labq:daemons', now, '+inf')) do
    live[daemon] = call('HGET', 'labq:hosts', daemon)
  end
  return live
end

local version = call('GET', 'labq:version')
if not version then
  call('SET', 'labq:version', VERSION)
elseif tonumber(version) ~= VERSION then
  return redis.error_reply('LABQVERSION ' .. version)
end

local reply = op[ARGV[1]](cjson.decode(ARGV[2]))
for id, run in pairs(runs) do
  if run.changed then call('XADD', 'labq:events', 'MAXLEN', '~', 1000, '*', 'run', id) end
end
return cjson.encode(reply or false)
