-- Deletes each key whose value has expired or, with an ARGV[1], is due. A full Redis allows this too.
for _, key in ipairs(KEYS) do
  local e = open(key)
  if e and (has_expired(e) or ARGV[1] and e.timed and now() > e.expire_at) then redis.call('pexpireat', key, 1) end
end
