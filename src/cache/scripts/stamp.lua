-- Follows a command that set a TTL, and gives the key its jitter and envelope.
-- Returns 1 if it did, 0 if the value had expired, and nil if the TTL stays exact.
local key, command, adopts, wraps = KEYS[1] or ARGV[#ARGV], ARGV[1], ARGV[2] == '1', ARGV[3] == '1'
local ttl, fresh, stale = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
-- A set or a hash may be an index of other keys, which must not end before them.
if redis.call('type', key).ok ~= 'string' or not redis.acl_check_cmd(command, key, '1') then return end

local old, time = open(key), now()
if not (adopts or old and old.timed) then return end
if old and has_expired(old) then
  redis.call('del', key)
  return 0
end
local new = { expire_at = time + fresh, written_at = time, ttl = ttl, stale = stale }
local value = not old and redis.call('get', key)
if value and value:find('^[+-]?%d+$') then return end

redis.call('pexpireat', key, new.expire_at + new.stale)
if redis.call('type', key).ok == 'none' then return 1 end
if wraps and old then
  redis.call('setrange', key, 0, header(old.length, new))
elseif wraps then
  redis.call('set', key, header(#value, new) .. value, 'keepttl')
elseif old then
  redis.call('set', key, storable(contents(key)), 'keepttl')
end
return 1
