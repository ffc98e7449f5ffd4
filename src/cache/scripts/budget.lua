-- Keeps one budget of permits for the whole fleet. `BudgetSync` describes the arguments, and `BudgetSynced`
-- the reply. The permits are sorted by when they expire, and the queue by when its reads arrived.
local STATE, PERMITS, QUEUE, MEMBERS = unpack(KEYS)
-- A permit is kept this long for a sidecar that has yet to hear of it, in case that sidecar has died.
local UNCLAIMED_MS = 300
local MEMBERSHIP_MS, IDLE_MS = 60000, 600000
local call, position = redis.call, 0
local function text()
  position = position + 1
  return ARGV[position]
end
local function number() return tonumber(text()) end

local now, sidecar, limit = number(), text(), number()
local function ticket() return sidecar .. ':' .. text() end

-- After a flush, the permits that other sidecars hold are counted until they have put them back.
local others, others_ms = number(), number()
if call('exists', MEMBERS) == 0 then
  for other = 1, others do call('zadd', PERMITS, now + others_ms, other) end
end
call('zremrangebyscore', MEMBERS, '-inf', now - MEMBERSHIP_MS)
local was_unknown = call('zadd', MEMBERS, now, sidecar)

local state, expected, proposed, keep_ms = call('get', STATE) or '', text(), text(), text()
if proposed ~= '' and (state == expected or state == '' and was_unknown == 1) then
  state = proposed
  call('set', STATE, state, 'px', keep_ms)
end

call('zremrangebyscore', PERMITS, '-inf', now)
for _ = 1, number() do
  local returned = ticket()
  if call('zrem', PERMITS, returned) == 0 then call('zrem', QUEUE, returned) end
end
for _ = 1, number() do
  local taken = ticket()
  call('zadd', PERMITS, now + number(), taken)
  call('zrem', QUEUE, taken)
end
local wanted, lengths = {}, {}
for index = 1, number() do
  wanted[index] = ticket()
  local arrived = now - number()
  lengths[index] = number()
  if not call('zscore', PERMITS, wanted[index]) then call('zadd', QUEUE, 'nx', arrived, wanted[index]) end
end

-- A limit of zero is none.
local automatic = tonumber(state:match('^1:(%d+):')) or 0
if automatic > 0 and (limit == 0 or automatic < limit) then limit = automatic end
local room = limit == 0 and call('zcard', QUEUE) or limit - call('zcard', PERMITS)
local admitted = room > 0 and call('zpopmin', QUEUE, room) or {}
for index = 1, #admitted, 2 do call('zadd', PERMITS, now + UNCLAIMED_MS, admitted[index]) end

local places = {}
for index, own in ipairs(wanted) do
  places[index] = call('zrank', QUEUE, own)
  if not places[index] then call('zadd', PERMITS, now + lengths[index], own) end
end
for _, key in ipairs({ PERMITS, QUEUE, MEMBERS }) do call('pexpire', key, IDLE_MS) end
return { state, was_unknown, call('zcard', PERMITS), call('zcard', QUEUE), call('zcard', MEMBERS), places }
