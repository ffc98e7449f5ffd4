-- This is the only Lua that knows the layout of a header, which is that of protect/envelope.rs.
--
-- Redis hashes every byte of a script that is sent whole, so each script gets only the paragraphs of this file
-- that it uses. Redis also prints a number slowly, so constant arguments are strings.

local MAGIC = '\245\0shed\193\158'

local LAYOUT = '>c8BBI6I6I6I6I4'

local function now()
  local time = redis.call('time')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Returns the fields of the key's header, or nothing if the key is not in an envelope. If `ends_at_ttl`, Redis
-- has the very TTL that was asked for, so the value is valid for as long as Redis has it.
local function open(key)
  local bytes = redis.pcall('getrange', key, '0', '37')
  assert(not bytes.err or bytes.err:find('WRONGTYPE'), bytes.err)
  if #bytes < 38 or bytes:sub(1, 8) ~= MAGIC then return end
  local _, version, kind, due, born, ttl, stale, length = struct.unpack(LAYOUT, bytes)
  assert(version == 1, 'the value was written by a later snowshed')
  return { bytes = bytes, timed = kind == 1, expire_at = due, written_at = born, ttl = ttl, stale = stale,
    length = length, ends_at_ttl = kind == 0 or due + stale == born + ttl }
end

-- Without `e`, the header has no times.
local function header(length, e)
  if not e then return struct.pack(LAYOUT, MAGIC, 1, 0, 0, 0, 0, 0, length) end
  return struct.pack(LAYOUT, MAGIC, 1, 1, e.expire_at, e.written_at, e.ttl, e.stale, length)
end

local function contents(key)
  return redis.call('getrange', key, '38', '-1')
end

-- A value that starts with the magic is never stored bare.
local function storable(value)
  return value:sub(1, 8) == MAGIC and header(#value) .. value or value
end

local function has_expired(e)
  return not e.ends_at_ttl and now() > e.expire_at
end

-- Leaves the TTL that the plain value would have. A full Redis allows each of these writes, and after one of
-- them any other.
local function drop_window(key, e)
  local left = redis.call('pttl', key)
  if not e.ends_at_ttl then
    redis.call('pexpireat', key, e.expire_at)
    if left > 0 and left < redis.call('pttl', key) then redis.call('pexpire', key, left) end
  elseif left < 0 then redis.pcall('persist', key) else redis.call('pexpire', key, left) end
end
