-- Leaves the plain value with the TTL that it has left. The sweep began ARGV[1] milliseconds ago.
local key = KEYS[1]
local e = open(key)
if not e then return 'plain' end
if not e.timed then return 'magic' end
local time, value = now(), contents(key)
if has_expired(e) then
  redis.call('del', key)
  return 'expired'
end
drop_window(key, e)
local stored = storable(value)
redis.call('set', key, stored, 'xx', 'keepttl')
if #stored > #value then return 'magic' end
return e.written_at > time - tonumber(ARGV[1]) and 'recent' or 'unwrapped'
