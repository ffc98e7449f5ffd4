-- Goes in front of every script that handles envelopes. The layout is that of protect/envelope.rs.
local LAYOUT, SIZE = '>c8BBI6I6I6I6I4', 38

local function now()
  local time = redis.call('time')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The first bytes of a string; nothing for any other type.
local function start(key)
  return redis.call('type', key).ok == 'string' and redis.call('getrange', key, 0, SIZE - 1) or ''
end

local function open(key)
  local bytes = start(key)
  if #bytes < SIZE or bytes:sub(1, 8) ~= MAGIC then return end
  local _, version, kind, expire_at, written_at, ttl, stale, length = struct.unpack(LAYOUT, bytes)
  if version ~= 1 then error('the value was written by a later snowshed') end
  return { timed = kind == 1, expire_at = expire_at, written_at = written_at, ttl = ttl, stale = stale, length = length }
end

-- Redis has the very TTL that was asked for, so the value is valid for as long as Redis has it.
local function ends_at_ttl(e)
  return e.expire_at + e.stale == e.written_at + e.ttl
end

local function has_expired(e)
  return e.timed and not ends_at_ttl(e) and now() > e.expire_at
end

local function header(length, e)
  if not e then return struct.pack(LAYOUT, MAGIC, 1, 0, 0, 0, 0, 0, length) end
  return struct.pack(LAYOUT, MAGIC, 1, 1, e.expire_at, e.written_at, e.ttl, e.stale, length)
end

-- A value that starts with the magic is never stored bare.
local function storable(value)
  return value:sub(1, 8) == MAGIC and header(#value) .. value or value
end

local function contents(key)
  return redis.call('getrange', key, SIZE, -1)
end

-- Leaves the TTL that the plain value would have. A full Redis allows this write, and after it any other.
local function drop_window(key, e)
  local left = redis.call('pttl', key)
  if not ends_at_ttl(e) then
    redis.call('pexpireat', key, left < 0 and e.expire_at or math.min(e.expire_at, now() + left))
  elseif left >= 0 then
    redis.call('pexpire', key, left)
  else
    redis.pcall('persist', key)
  end
end
