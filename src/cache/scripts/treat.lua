-- Readies keys for a command. ARGV[1] is vacate, purge, unwrap or lift, as in plan.rs.
local treatment, first = ARGV[1], #KEYS > 0 and 1 or 2
local keys = #KEYS > 0 and KEYS or ARGV
for i = first, #keys do
  local key = keys[i]
  local e = open(key)
  if e and (has_expired(e) or treatment == 'vacate' and e.timed and now() > e.expire_at) then
    redis.call('del', key)
  elseif e and (treatment == 'lift' or treatment == 'unwrap' and e.timed) then
    local value = contents(key)
    if e.timed then drop_window(key, e) end
    redis.call('set', key, treatment == 'lift' and value or storable(value), 'xx', 'keepttl')
  end
end
