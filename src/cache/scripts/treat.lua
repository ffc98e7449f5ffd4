-- Readies keys for a command, on a full Redis too. ARGV[1] is due, purge or unwrap: see `Treatment`.
local treatment = ARGV[1]
for _, key in ipairs(KEYS) do
  local e = open(key)
  if e and (has_expired(e) or treatment == 'due' and e.timed and now() > e.expire_at) then
    redis.call('pexpireat', key, 1)
  elseif e and treatment == 'unwrap' and e.timed then
    local value = contents(key)
    drop_window(key, e)
    redis.call('set', key, storable(value), 'xx', 'keepttl')
  end
end
