-- Brings the key's logical expiry forward to ARGV[1] milliseconds from now, and lengthens nothing.
-- ARGV[2] is the stale window to give it, and ARGV[3] what an envelope has for "no TTL".
-- ARGV[4] is 1 if a plain string with a TTL is changed too. Returns 'changed', or why not.
local key, time, stale, ttl = KEYS[1], now(), tonumber(ARGV[2]), tonumber(ARGV[3])
local expire_at, e = time + tonumber(ARGV[1]), open(key)
if e and e.timed then
  if expire_at >= e.expire_at then return 'due_sooner' end
  -- The value would have been served until then anyway, so even one that was no fill may stand in.
  e.stale = math.min(math.max(e.stale, stale), e.expire_at + e.stale - expire_at)
  e.expire_at = expire_at
  -- A full Redis allows this write, and after it any other.
  local left = redis.call('pttl', key)
  if left < 0 then e.ttl = ttl end
  if left < 0 or time + left > expire_at + e.stale then redis.call('pexpireat', key, expire_at + e.stale) end
  if redis.call('type', key).ok == 'string' then redis.call('setrange', key, 0, header(e.length, e)) end
  return 'changed'
end

if redis.call('type', key).ok ~= 'string' then return 'other_types' end
local value = e and contents(key) or redis.call('get', key)
-- INCR, INCRBYFLOAT and PFADD keep counts in these.
if value:find('^[+-]?%d+$') or value:find('^[+-]?%d+%.%d+$') or value:sub(1, 4) == 'HYLL' then return 'counters' end
local left = redis.call('pttl', key)
if left >= 0 then
  if expire_at >= time + left then return 'due_sooner' end
  if ARGV[4] ~= '1' then return 'plain_with_ttl' end
  stale, ttl = math.min(stale, time + left - expire_at), left
end
redis.call('pexpireat', key, expire_at + stale)
if stale > 0 then
  local new = { expire_at = expire_at, written_at = time, ttl = ttl, stale = stale }
  redis.call('set', key, header(#value, new) .. value, 'xx', 'keepttl')
end
return 'changed'
