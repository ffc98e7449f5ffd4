-- Leaves the plain value with its logical TTL. The sweep began ARGV[1] milliseconds ago.
local key = KEYS[1]
local e = open(key)
if not e then return 'plain' end
if not e.timed then return 'magic' end
local time, value = now(), contents(key)
if time > e.expire_at then
  redis.call('del', key)
  return 'expired'
end
-- A full Redis allows this write, and after it any other.
redis.call('pexpireat', key, e.expire_at, 'lt')
local stored = storable(value)
redis.call('set', key, stored, 'xx', 'keepttl')
if #stored > #value then return 'magic' end
return e.written_at > time - tonumber(ARGV[1]) and 'recent' or 'unwrapped'
