-- The script's entry point: bring the layout up to date, run one operation, and announce the runs that it changed.

local QUIET_S = 3 -- a daemon ticks each second at least, so one that was killed need not be waited for a whole lease

-- Version 2 reads the runs, jobs and messages of version 1 as they are. Its daemons have other records, and those of
-- version 1 could not read a new run, so the change waits until they have stopped. Their jobs then count as lost.
local function upgrade_from_1()
  local silence = now - tonumber(call('GET', 'labq:clock') or 0)
  if call('ZCOUNT', 'labq:daemons', now, '+inf') > 0 and silence < QUIET_S then return false end
  call('DEL', 'labq:daemons', 'labq:hosts', 'labq:calls')
  return true
end

local version = tonumber(call('GET', 'labq:version'))
if version == 1 and not upgrade_from_1() then return redis.error_reply('LABQINUSE') end
if not version or version == 1 then
  call('SET', 'labq:version', VERSION)
elseif version ~= VERSION then
  return redis.error_reply('LABQVERSION ' .. version)
end

local reply = op[ARGV[1]](cjson.decode(ARGV[2]))
for list in pairs(unsorted) do bring_due_forward(list) end
for id, run in pairs(runs) do
  if run.changed then call('XADD', 'labq:events', 'MAXLEN', '~', 1000, '*', 'run', id) end
end
return cjson.encode(reply or false)
