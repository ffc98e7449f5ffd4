-- Goes in front of scripts that ask what the caller may do. Without acl_check_cmd the commands are run,
-- so each must read, or have arguments that Redis refuses after it has checked the permission.
local may = redis.acl_check_cmd or function(...)
  local reply = redis.pcall(...)
  return not (type(reply) == 'table' and reply.err and (reply.err:find("can't") or reply.err:find('NOPERM')))
end

-- The commands of snowshed's scripts that the caller may not run on this key.
local function denied(key)
  local names = {}
  for _, command in ipairs({
    { 'time' }, { 'type', key }, { 'strlen', key }, { 'pttl', key }, { 'getrange', key, '0', '1' }, { 'get', key },
    { 'set', key, '', '?' }, { 'setrange', key, '?', '' }, { 'psetex', key, '?', '' }, { 'pexpire', key, '?' },
    { 'pexpireat', key, '?' },
  }) do
    if not may(unpack(command)) then table.insert(names, '+' .. command[1]) end
  end
  return names
end
