-- The Celery message that asks for an attempt.

local function task_id(run, name, attempt)
  local id = redis.sha1hex(run.id .. '/' .. name .. '/' .. attempt)
  return table.concat({id:sub(1, 8), id:sub(9, 12), id:sub(13, 16), id:sub(17, 20), id:sub(21, 32)}, '-')
end

-- As Python's `repr` has it.
local function quoted(text)
  local mark = text:find("'") and not text:find('"') and '"' or "'"
  local escaped = text:gsub('[\\' .. mark .. ']', '\\%0'):gsub('%c', function(c) return ('\\x%02x'):format(c:byte()) end)
  return mark .. escaped .. mark
end

-- An attempt's arguments as Flower shows them. It is a Python literal, which broker/tasks.py reads back.
local function shown(run, name, attempt)
  local readable, spec = pcall(cjson.decode, call('HGET', run.key .. ':specs', name))
  local params = {}
  local function add(key, value) -- a value is its spelling and its data
    if value then params[#params + 1] = key .. '=' .. (type(value[1]) == 'string' and value[1] or cjson.encode(value[1])) end
  end
  if readable and type(spec) == 'table' then
    for key, value in pairs(spec.point or {}) do add(key, value) end
    table.sort(params)
    add('dataset', spec.dataset)
    add('seed', spec.seed)
  end
  if run.fixed ~= '' then params[#params + 1] = run.fixed end
  local text = table.concat(params, ', ')
  if #text > 600 then text = text:sub(1, 600):gsub('[\192-\255][\128-\191]*$', '') .. '...' end -- whole characters
  local form = "{'run': %s, 'job': %s, 'attempt': %d, 'params': %s, 'run_id': %s}"
  return form:format(quoted(run.label), quoted(name), attempt, quoted(text), quoted(run.id))
end

-- A Celery task message (protocol 2) in kombu's Redis envelope. Writing it here puts the message and the state that
-- promises it in one atomic step. Each attempt has one task id, however often its message is sent.
local function message_for(run, name, job)
  local attempt = job.attempts + 1
  local id = task_id(run, name, attempt)
  local kwargs = {
    version = MESSAGE_VERSION, run = run.id, job = name, stage = job.stage, attempt = attempt, alone = job.alone,
  }
  return cjson.encode({
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    body = '[[],' .. cjson.encode(kwargs) .. ',{}]',
    headers = {
      lang = 'py', task = run.task, id = id, root_id = id, retries = 0, ignore_result = true, argsrepr = '()',
      kwargsrepr = shown(run, name, attempt),
    },
    properties = {
      correlation_id = id, delivery_tag = id, delivery_mode = 2, priority = run.priority,
      delivery_info = {exchange = '', routing_key = run.route or run.queue},
    },
  })
end

-- The id of the run that a message belongs to, or nil if somebody else put it in the queue.
local function run_of(message)
  local readable, id = pcall(function() return cjson.decode(cjson.decode(message).body)[2].run end)
  return readable and id or nil
end
