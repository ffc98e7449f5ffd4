-- Leaves each key's plain value, with the TTL that it would have. Any ARGV[1] bares one that starts with the magic too.
-- Redis hashes every byte of this for each command that it goes with, so it is kept short. It also prints
-- a number slowly, so constant arguments are strings.
local call, failure = redis.pcall
for _, key in ipairs(KEYS) do
  local head = call('getrange', key, '0', '37')
  if #head == 38 and head:sub(1, 8) == MAGIC and (ARGV[1] or head:byte(10) > 0) then
    local form, due, born, ttl, stale = struct.unpack('>HI6I6I6I6', head, 9)
    -- Version 1, with times or without. The other keys may be those of other commands.
    if form > 257 then failure = { err = 'ERR later version' } else
      -- Each branch makes a write that a full Redis allows. After one, it allows the SET too.
      local left = call('pttl', key)
      if form > 256 and due + stale ~= born + ttl then
        call('pexpireat', key, due)
        if left > 0 and left < call('pttl', key) then call('pexpire', key, left) end
      elseif left < 0 then call('persist', key) else call('pexpire', key, left) end
      local rest = call('getrange', key, '38', '-1')
      if not ARGV[1] and rest:sub(1, 8) == MAGIC then rest = MAGIC .. '\1\0' .. head:sub(11) .. rest end
      redis.call('set', key, rest, 'xx', 'keepttl')
    end
  end
end
return failure
