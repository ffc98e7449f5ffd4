-- Readies keys for a command. ARGV[1] is purge, unwrap or lift, as in plan.rs.
local treatment, first = ARGV[1], #KEYS > 0 and 1 or 2
local keys = #KEYS > 0 and KEYS or ARGV
for i = first, #keys do
  local key = keys[i]
  local e = open(key)
  if e and e.timed and now() > e.expire_at then
    redis.call('del', key)
  elseif e and (treatment == 'lift' or treatment == 'unwrap' and e.timed) then
    local value = contents(key)
    -- A full Redis allows this write, and after it any other.
    if e.timed then redis.call('pexpireat', key, e.expire_at) end
    redis.call('set', key, treatment == 'lift' and value or storable(value), 'xx', 'keepttl')
  end
end
